"""The tensor's own state: its description and its place in autograd. Ops add the rest of its methods."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from braidflow import _native
from braidflow.core import devices, dtypes, shapes, strides
from braidflow.core.meta import SparseLayout
from braidflow.core.shapes import Size
from braidflow.tensor import engine, history, memory
from braidflow.tensor.methods import TensorMethods
from braidflow.tensor.nodes import AccumulateGrad, Node, RemovableHandle, add_hook
from braidflow.tensor.state import state


class Tensor(TensorMethods):
    """An array of numbers with PyTorch's semantics. Ops on it are queued; reading its values waits for them."""

    # NumPy leaves `array * tensor` to the tensor.
    __array_priority__ = 1000
    is_xpu = is_mps = is_quantized = is_nested = False

    def __hash__(self) -> int:
        return id(self)

    @property
    def shape(self) -> Size:
        return self._layout.meta.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self._layout.meta.dtype

    @property
    def device(self) -> devices.device:
        """A global tensor's stands for its placement: a factory that is given it makes a broadcast tensor there."""
        place: Any = self._layout.meta.device
        return place if place.sbp is None else place.whole

    @property
    def ndim(self) -> int:
        return self._layout.meta.ndim

    @property
    def is_sparse(self) -> bool:
        return type(self._layout) is SparseLayout

    @property
    def is_cpu(self) -> bool:
        return self._layout.meta.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self._layout.meta.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self._layout.meta.device.type == "meta"

    @property
    def itemsize(self) -> int:
        return self._layout.meta.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._layout.meta.numel * self.itemsize

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[self._existing_dim("size", dim)]

    def stride(self, dim: int | None = None) -> Any:
        return self._layout.strides if dim is None else self._layout.strides[self._existing_dim("stride", dim)]

    def _existing_dim(self, name: str, dim: int) -> int:
        if not self.ndim:
            raise IndexError(f"{name}: Dimension specified as {dim} but tensor has no dimensions")
        return shapes.normalize_dim(name, dim, self.ndim)

    def dim(self) -> int:
        return self._layout.meta.ndim

    def numel(self) -> int:
        return self._layout.meta.numel

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.itemsize

    def storage_offset(self) -> int:
        return self._logical_offset

    def is_floating_point(self) -> bool:
        return self._layout.meta.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_signed(self) -> bool:
        return self.dtype.is_signed

    def is_contiguous(self, memory_format: strides.memory_format = strides.memory_format.contiguous_format) -> bool:
        if memory_format in (strides.memory_format.contiguous_format, strides.memory_format.preserve_format):
            return self._layout.contiguous
        if self.ndim != (4 if memory_format is strides.memory_format.channels_last else 5):
            return False
        return strides.equivalent(self.shape, self._layout.strides, strides.for_format(self.shape, memory_format))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))

    # Autograd

    @property
    def requires_grad(self) -> bool:
        if state.tracer is not None:
            self = state.tracer.stand_in(self)
        if self._base is not None:
            history.refresh(self)
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if state.tracer is not None and (stand_in := state.tracer.stand_in(self)) is not self:
            stand_in.requires_grad_(requires_grad)
            return self
        if not self.is_leaf:
            if requires_grad:
                return self
            raise RuntimeError("you can only change requires_grad flags of leaf variables; use detach() instead")
        if requires_grad:
            if not self.dtype.is_differentiable:
                raise RuntimeError(f"only Tensors of floating point dtype can require gradients, not {self.dtype}")
            if self.is_sparse:
                raise NotImplementedError("a sparse tensor cannot require gradients; use to_dense() first")
            # A view that becomes a leaf is the base of its own views from now on.
            self._base = self._derivation = None
            self._node = self._node or AccumulateGrad(self)
        self._requires_grad = bool(requires_grad)
        return self

    @property
    def grad_fn(self) -> Node | None:
        return self._node if self.requires_grad and type(self._node) is not AccumulateGrad else None

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def _version(self) -> int:
        return self._counter[0] if self._counter else 0

    @property
    def grad(self) -> Any:
        return self._grad if state.tracer is None else state.tracer.grad_holder(self)._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"assigned grad expected to be a Tensor or None, but got {type(value).__name__}")
            if value._layout.meta is not self._layout.meta or value is self:
                raise RuntimeError(
                    f"an assigned grad must be another tensor with {self._layout.meta}, but got {value._layout.meta}"
                )
        (self if state.tracer is None else state.tracer.grad_holder(self))._grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """The same memory, outside autograd: changes through it do not count as changes of this tensor."""
        result = memory.alias(self)
        result._counter = None
        return result

    @data.setter
    def data(self, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        if self._requires_grad and not source.dtype.is_differentiable:
            raise RuntimeError(f"data set to a tensor that requires gradients must be floating point: {source.dtype}")
        if source.is_sparse != self.is_sparse:
            raise RuntimeError("data cannot be set from a sparse tensor to a strided one, or back; use to_dense()")
        memory.rebind(self, source)
        if self.is_leaf:
            self._base = self._derivation = None
        if type(self._node) is AccumulateGrad:
            self._node.metas = (self._layout.meta,)

    def detach(self) -> Tensor:
        return memory.alias(self)

    def detach_(self) -> Tensor:
        if self._derivation is not None and self.requires_grad:
            raise RuntimeError("Can't detach views in-place. Use detach() instead.")
        self._node, self._output_index, self._requires_grad = None, 0, False
        return self

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        engine.backward(self, gradient, retain_graph, create_graph, inputs)

    def _hooked_node(self) -> Node:
        if not self.requires_grad:
            raise RuntimeError("cannot register a hook on, or retain the grad of, a tensor that doesn't require grad")
        return self._node if state.tracer is None else state.tracer.stand_in(self)._node

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """`hook` gets this tensor's gradient in each backward pass, and may return one to use instead."""
        return add_hook(self._hooked_node().own_hooks().tensor, (self._output_index, hook))

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        if not self.is_leaf:
            raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
        return add_hook(self._hooked_node().own_hooks().accumulated, hook)

    def retain_grad(self) -> None:
        node = self._hooked_node()
        if not self.is_leaf:
            node.own_hooks().retained[self._output_index] = weakref.ref(self)

    @property
    def retains_grad(self) -> bool:
        node = self.grad_fn
        return node is not None and node.hooks is not None and self._output_index in node.hooks.retained

    def as_subclass(self, cls: type[Any]) -> Any:
        """An alias of another tensor class, which stays in the autograd graph."""
        return Tensor._adopt(cls, self.view(self.shape) if self.requires_grad else self.detach())

    @staticmethod
    def _make_subclass(cls: type[Any], data: Tensor, require_grad: bool = False) -> Any:
        """A leaf of class `cls` on the memory of `data`: how `Parameter` is made."""
        return Tensor._adopt(cls, data.detach()).requires_grad_(require_grad)

    @staticmethod
    def _adopt(cls: type[Any], source: Tensor) -> Any:
        result: Any = _native.Handle.__new__(cls)
        memory.rebind(result, source)
        for name in ("_counter", "_base", "_derivation", "_node", "_output_index", "_requires_grad"):
            setattr(result, name, getattr(source, name))
        return result


_native.set_tensor_type(Tensor)
