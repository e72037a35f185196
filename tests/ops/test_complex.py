"""Complex numbers and Fourier transforms against PyTorch."""

import io

import numpy as np
import pytest
import torch

import braidflow as flow


def arrays(*shapes, real=False):
    random = np.random.default_rng(0)
    return [random.normal(size=shape) + (0 if real else 1j * random.normal(size=shape)) for shape in shapes]


def values(tensor):
    return tensor.detach().cpu().resolve_conj().resolve_neg().numpy()


def outcome(m, function, data):
    """The result, the gradients of a real loss, and the gradients of their size."""
    inputs = [m.tensor(each, requires_grad=True) for each in data]
    found = latest = [function(m, *inputs)]
    for _ in range(2):
        terms = [
            ((each + 0.5).real.sin() + (each * (0.5 + 1j)).imag.cos()).sum() for each in latest if each.requires_grad
        ]
        grads = m.autograd.grad(sum(terms), inputs, create_graph=True, allow_unused=True) if terms else ()
        latest = [m.zeros_like(input) if each is None else each for each, input in zip(grads, inputs)]
        found = found + latest
    return [values(each) for each in found]


def compare(function, data):
    for ours, wanted in zip(outcome(flow, function, data), outcome(torch, function, data), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-7, atol=1e-9, strict=True)


def changed(m, x, y):
    z = x.clone()
    z *= y
    z[0] += 1j
    z[:, 1].real.mul_(2)
    z /= y + 1
    z.imag = y.real
    z[m.tensor([1])] = y[0]
    z[x.real > 1] = 2j
    return z


UNARY = "neg reciprocal sqrt rsqrt exp log log2 sin cos tan sinh cosh tanh sigmoid abs angle sgn conj square adjoint"
UNARY += " sum mean prod norm clone isnan isfinite isreal tril"
CASES = {name: lambda m, x, y, name=name: getattr(x, name)() for name in UNARY.split()} | {
    "arithmetic": lambda m, x, y: (x + y) * (x - y[0]) / y,
    "mixed": lambda m, x, y: (x.real * y + 2j) / y.imag - (1 - 3j) / x + (1j - x.imag) * 2,
    "scaled": lambda m, x, y: x.add(y, alpha=2j).addcmul(x, y, value=0.5).lerp(y, 0.25),
    "pow": lambda m, x, y: x**y + x**2 + x**-1 + x**1.5 + 2**y + x.real**1j,
    "parts": lambda m, x, y: m.polar(x.abs(), y.real) + m.complex(x.imag, y.real[0]),
    "views": lambda m, x, y: m.view_as_complex(m.view_as_real(x.t()[1:]) * 2).unsqueeze(0),
    "eq": lambda m, x, y: m.stack([x == x.real + 1j * y.imag, x != x, m.isclose(x, x + 1e-9j), m.isclose(x, y)]),
    "where": lambda m, x, y: m.where(x.real > 0, x, y.real.detach()) + m.where(x.imag > 0, 1j, y),
    "scans": lambda m, x, y: x.cumsum(1) + y.cumprod(1) + x.prod(0) + y.sum(1, keepdim=True),
    "matmul": lambda m, x, y: x @ y.mH + m.einsum("ij,kj->ik", x, y) + m.vdot(x[0], y[1]) + x @ y[0],
    "joins": lambda m, x, y: m.stack([m.cat([x, y.real]).flip(0), m.cat([y, x]).roll(1, 1)]),
    "index": lambda m, x, y: x[m.tensor([1, 0, 1])] + y[y.real > 0].sum(),
    "pad": lambda m, x, y: m.nn.functional.pad(x, (1, 2), value=2.0) + m.nn.functional.pad(y, (2, 1), "reflect"),
    "in_place": changed,
    "cov": lambda m, x, y: x.cov() + y.cov(fweights=m.tensor([1, 2, 3])),
    "corrcoef": lambda m, x, y: x.corrcoef()[0, 1],
    "gradient": lambda m, x, y: m.gradient(x, dim=1)[0],
    "addr": lambda m, x, y: x.addr(y[:, 0], y[0], beta=0.5, alpha=1.5),
    "masked_var": lambda m, x, y: m.masked.var(x, 1, mask=m.tensor([[True, True, False], [True, True, True]])),
    "conversions": lambda m, x, y: x.real.to(m.cdouble) + m.full((3,), 1j) + m.ones_like(y),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    compare(CASES[name], arrays((2, 3), (2, 3)))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_transforms(name):
    data = arrays((3, 4), real=name in ("rfft", "ihfft"))
    compare(lambda m, x: getattr(m.fft, name)(x), data)
    compare(lambda m, x: getattr(m.fft, name)(x, 7, 0, "ortho"), data)
    compare(lambda m, x: getattr(m.fft, name + "2")(x, (2, 3), norm="forward"), data)
    compare(lambda m, x: getattr(m.fft, name + "n")(x.real, dim=(1, 0)), data)


def test_short_time_transforms():
    def spectra(m, x):
        return m.stft(x, 8, 2, 6, m.hamming_window(6, dtype=m.float64), return_complex=True)

    def signal(m, x):
        return m.istft(spectra(m, x) * (1 + 1j), 8, 2, 6, m.hann_window(6, dtype=m.float64), length=19)

    compare(spectra, arrays((2, 20), real=True))
    compare(signal, arrays((2, 20), real=True))


@pytest.mark.parametrize("size", [1, 6, 7])
def test_windows_and_frequencies(size):
    def made(m):
        names = ["hann", "hamming", "blackman", "bartlett", "kaiser"]
        windows = [getattr(m, f"{name}_window")(size, periodic) for name in names for periodic in (True, False)]
        steps = m.fft.fftfreq(size, 0.5)
        return values(m.cat([*windows, steps, m.fft.fftshift(steps), m.fft.ifftshift(steps), m.fft.rfftfreq(size)]))

    np.testing.assert_allclose(made(flow), made(torch), atol=1e-6, strict=True)


def test_promotion_and_text():
    def made(m):
        z = m.tensor([1 + 2j, -0.5j, 30])
        wide = m.tensor(1j, dtype=m.cdouble)
        tensors = [z, z * wide, z.real.double() * 1j, m.arange(2) * wide, z.real * wide, z + z.real.double(), z[0]]
        return [repr(each).replace("braidflow", "torch") for each in tensors], z.tolist(), z[1].item()

    assert made(flow) == made(torch)


def test_checkpoints_cross_over():
    (array,) = arrays((2, 3))
    for writer, reader in ((flow, torch), (torch, flow)):
        file = io.BytesIO()
        writer.save(writer.tensor(array).cfloat()[:, 1:], file)
        file.seek(0)
        np.testing.assert_array_equal(values(reader.load(file)), array.astype(np.complex64)[:, 1:], strict=True)


def test_normal_numbers_have_unit_variance():
    flow.manual_seed(0)
    z = flow.randn(20000, dtype=flow.cfloat)
    assert [z.real.var().item(), z.imag.var().item()] == pytest.approx([0.5, 0.5], abs=0.03)


def test_refusals():
    z = flow.tensor([1j, 2], requires_grad=True)
    for call in (z.relu, z.floor, z.max, z.sort, z.var, lambda: z < 1, lambda: z.softmax(0), z.sum().backward):
        with pytest.raises(RuntimeError, match="complex"):
            call()
    with pytest.raises(RuntimeError, match="can't be cast"):
        flow.ones(2).mul_(1j)
    with pytest.warns(UserWarning, match="imaginary"):
        assert z.float().tolist() == [0, 2]


@pytest.mark.parametrize(("function", "dtype"), [(lambda x: (x * 1j).abs(), "float32"), (lambda x: x, "complex64")])
def test_export_refuses(function, dtype):
    with pytest.raises(RuntimeError, match="complex numbers"):
        flow.onnx.export(function, (flow.ones(2, dtype=getattr(flow, dtype)),), io.BytesIO())


def model_of(m):
    class Model(m.nn.Module):
        """Rotary embeddings, then a Fourier layer."""

        def __init__(self):
            super().__init__()
            self.scale = m.nn.Parameter(m.linspace(0.5, 1.5, 8))
            self.weight = m.nn.Parameter(m.tensor(arrays((3, 3, 2))[0]).cfloat())
            self.register_buffer("turns", m.polar(m.ones(3, 4), m.outer(m.arange(3.0), m.arange(4.0))))

        def forward(self, x):
            x = m.view_as_real(m.view_as_complex((x * self.scale).reshape(2, 3, 4, 2)) * self.turns).flatten(2)
            spectrum = m.zeros(2, 3, 5, dtype=m.cfloat, device=x.device)
            spectrum[..., :2] = m.einsum("bix,iox->box", m.fft.rfft(x)[..., :2], self.weight)
            return (m.fft.irfft(spectrum) - x).square().mean()

    return Model()


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {})])
@pytest.mark.parametrize("in_graph", [False, True])
def test_training(name, options, in_graph):
    def trained(m):
        model, x = model_of(m), m.tensor(arrays((2, 3, 8), real=True)[0]).float()
        optimizer = getattr(m.optim, name)(model.parameters(), lr=0.05, **options)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
            return loss

        class Step(flow.nn.Graph):
            def __init__(self):
                super().__init__()
                self.model = model
                self.add_optimizer(optimizer)

            def build(self, x):
                (loss := self.model(x)).backward()
                return loss

        run = Step() if in_graph and m is flow else step
        return np.concatenate(
            [[run(x).item() for _ in range(3)], *(values(each).ravel() for each in model.parameters())]
        )

    np.testing.assert_allclose(trained(flow), trained(torch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["arithmetic", "views", "joins", "conversions", "clone"])
def test_compiled_with_complex_inputs_and_results(name):
    data = arrays((2, 3), (2, 3))
    found = []
    for m, wrap in ((flow, flow.compile), (torch, lambda function: function)):
        x, y = (m.tensor(each, requires_grad=True) for each in data)
        result = wrap(lambda x, y, m=m: CASES[name](m, x, y))(x, y)
        result.abs().sum().backward()
        found.append(np.concatenate([values(result).ravel(), values(x.grad).ravel()]))
    np.testing.assert_allclose(*found)


def test_gradcheck_sees_both_parts():
    z = flow.tensor(arrays((2,))[0], requires_grad=True)
    assert flow.autograd.gradcheck(lambda z: z * z.conj().exp(), z)
    assert not flow.autograd.gradcheck(lambda z: flow.complex(z.real, z.imag.detach()), z, raise_exception=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.tensor([complex(np.inf, -np.inf), complex(np.nan, 1)]).nan_to_num(),
        lambda m, x: x.scatter_reduce(1, m.zeros(2, 3, dtype=m.int64), x, "mean"),
        lambda m, x: m.tensor(m.nn.Embedding(2, 3, _weight=x).weight.requires_grad),
    ],
)
def test_complex_numbers_are_not_taken_for_integers(function):
    ours, wanted = (values(function(m, m.tensor(*arrays((2, 3))))) for m in (flow, torch))
    np.testing.assert_allclose(ours, wanted, strict=True)


@pytest.mark.parametrize("conversion", ["float", "double", "half", "bfloat16"])
def test_a_modules_change_of_precision_keeps_imaginary_parts(conversion):
    layer = flow.nn.Linear(1, 1)
    layer.register_buffer("rotation", flow.tensor([1 + 2j]))
    layer.gain = flow.nn.Parameter(flow.tensor([3j]))
    getattr(layer, conversion)()
    assert layer.weight.dtype is getattr(flow, conversion)
    assert (layer.rotation.item(), layer.gain.item()) == (1 + 2j, 3j)
