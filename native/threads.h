// What the runtime's threads share: how they start and how they wait.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <string>
#include <thread>

namespace braidflow {

// How long an idle thread polls before it sleeps.
inline std::atomic<int> spin_microseconds{50};

// Starts a detached, named thread that leaves signals to Python's threads.
template <typename Body>
void start_thread(std::string name, Body body) {
  // Both sides name it, so that neither can see it under the name that it inherits.
  std::thread thread([name, body] {
    sigset_t signals;
    sigemptyset(&signals);
    for (int number : {SIGINT, SIGTERM, SIGALRM, SIGCHLD}) sigaddset(&signals, number);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name.c_str());
    body();
  });
  pthread_setname_np(thread.native_handle(), name.c_str());
  thread.detach();
}

// Polls for a short while; false means that the caller should sleep instead.
template <typename Condition>
bool spin_until(Condition condition) {
  if (condition()) return true;
  auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(spin_microseconds.load());
  while (std::chrono::steady_clock::now() < deadline) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

}  // namespace braidflow
