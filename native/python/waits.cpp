// Every wait of a Python thread: without the GIL, answering Ctrl-C, and never on a pause that the thread itself made.
#include "binding.h"

namespace braidflow {
namespace {

template <typename Wait>
void wait_interruptibly(Wait wait_briefly, uint64_t sequence, const char* purpose) {
  while (!without_gil(wait_briefly)) {
    if (PyErr_CheckSignals()) throw nb::python_error();
    refuse_if_stuck(sequence, purpose);
  }
}

}  // namespace

void refuse_if_stuck(uint64_t sequence, const char* purpose) {
  if (vm().is_stuck(sequence)) nb::handle(hooks.raise_paused)(purpose);
}

void wait_until(const Clock& clock) {
  if (vm().reached(clock)) return;
  wait_interruptibly([&] { return vm().wait_briefly(clock); }, std::max(clock[kCompute], clock[kHost]),
                     "this needs the result of queued work");
}

void wait_for_room() {
  if (vm().full()) wait_interruptibly([] { return vm().wait_briefly_for_room(); }, UINT64_MAX, "the queue is full");
}

// Other threads may submit while this one waits, so these return only on finding the VM so with the GIL held.
void drain() {
  while (!vm().reached(vm().submitted())) wait_until(vm().submitted());
}

void wait_for_rest() {
  while (!vm().comes_to_rest()) {
    without_gil([] { return vm().wait_briefly_for_rest(); });
    if (PyErr_CheckSignals()) throw nb::python_error();
  }
}

void raise_if(const std::shared_ptr<Fault>& fault) {
  if (!fault) return;
  nb::handle(hooks.raise_fault)(fault->op, fault->kind, fault->message, fault->value, fault->bound, fault->site);
}

void announce_stop() {
  if (vm().has_news() && vm().stop(true)) nb::handle(hooks.raise_paused)(nb::none());
}

}  // namespace braidflow
