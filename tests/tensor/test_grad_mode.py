from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scenarios import both, leaf, like_pytorch


@like_pytorch
def test_nested_blocks_and_plain_calls(m):
    x, seen = leaf(m, 2), []
    with m.no_grad():
        seen.append((x * 2).requires_grad)
        with m.enable_grad():
            seen.append((x * 2).requires_grad)
            with m.set_grad_enabled(False), m.inference_mode():
                seen.append((x * 2).requires_grad)
        m.set_grad_enabled(True)
        seen.append((x * 2).requires_grad)
    return seen, m.is_grad_enabled()


@both
@pytest.mark.parametrize(
    "decorator",
    [
        lambda m: m.no_grad,
        lambda m: m.no_grad(),
        lambda m: m.set_grad_enabled(False),
        lambda m: m.inference_mode,
        lambda m: m.inference_mode(),
    ],
)
def test_decorators(m, decorator):
    @decorator(m)
    def descend(depth):
        return descend(depth - 1) if depth > 0 else 1 / (depth + 1) and m.is_grad_enabled()

    assert (m.is_grad_enabled(), descend(2), descend.__name__) == (True, False, "descend")
    with pytest.raises(ZeroDivisionError):
        descend(-1)
    assert m.is_grad_enabled()


@like_pytorch
def test_a_decorated_generator_leaves_its_consumer_alone(m):
    seen = []

    @m.no_grad()
    def generate():
        try:
            seen.append((yield m.is_grad_enabled()))
            yield m.is_grad_enabled()
        except KeyError:
            yield m.is_grad_enabled()
        finally:
            seen.append(m.is_grad_enabled())

    generator = generate()
    seen += [next(generator), m.is_grad_enabled(), generator.send("sent"), generator.throw(KeyError())]
    generator.close()
    return seen, m.is_grad_enabled()


@both
def test_each_thread_has_its_own_mode(m):
    with ThreadPoolExecutor(1) as pool:
        with m.no_grad():
            assert pool.submit(m.is_grad_enabled).result()
        pool.submit(m.set_grad_enabled, False).result()
        assert m.is_grad_enabled()
