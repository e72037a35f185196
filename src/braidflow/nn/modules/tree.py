"""The tree of a module's parameters, buffers and submodules: registering them, finding them and walking them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from braidflow.nn.modules.hooks import HookTable
from braidflow.nn.parameter import Buffer, Parameter
from braidflow.tensor import Tensor

if TYPE_CHECKING:
    from braidflow.nn.modules.module import Module

TABLES = ("_parameters", "_buffers", "_modules")
# For each table, the hooks that see every registration in any module.
REGISTRATION_HOOKS: dict[str, HookTable] = {table: OrderedDict() for table in TABLES}


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class ModuleTree:
    """The part of `Module` that holds its members. Its helpers are mangled, so that subclasses may use any name."""

    def __init__(self) -> None:
        # Members may be None, which reserves the name.
        self._parameters: dict[str, Any]
        self._buffers: dict[str, Any]
        self._modules: dict[str, Any]
        self._non_persistent_buffers_set: set[str]
        vars(self).update(_parameters={}, _buffers={}, _modules={}, _non_persistent_buffers_set=set())

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        for table in TABLES:
            if name in state.get(table, ()):
                return state[table][name]
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__dict__
        if isinstance(value, Parameter) or name in state.get("_parameters", ()):
            self.__release(name, "_parameters")
            self.register_parameter(name, value)
        elif isinstance(value, ModuleTree) or name in state.get("_modules", ()):
            self.__release(name, "_modules")
            self.__store("_modules", name, _checked(name, value, ModuleTree, "Module"))
        elif isinstance(value, Buffer):
            self.__release(name, "_buffers")
            self.register_buffer(name, value, value.persistent)
        elif name in state.get("_buffers", ()):
            self.register_buffer(name, value, name not in self._non_persistent_buffers_set)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if any(name in vars(self).get(table, ()) for table in TABLES):
            self.__release(name)
        else:
            object.__delattr__(self, name)

    def __dir__(self) -> list[str]:
        members = [name for table in TABLES for name in getattr(self, table) if not name[0].isdigit()]
        return sorted({*super().__dir__(), *members})

    def __require_initialised(self, name: str) -> None:
        if "_modules" not in vars(self):
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() call; call super().__init__() first")

    def __release(self, name: str, keep: str | None = None) -> None:
        """Frees the name everywhere but in the table `keep`, where it holds its place in the order."""
        self.__require_initialised(name)
        vars(self).pop(name, None)
        self._non_persistent_buffers_set.discard(name)
        for table in TABLES:
            if table != keep:
                getattr(self, table).pop(name, None)

    def __check_name(self, table: str, name: str) -> None:
        self.__require_initialised(name)
        if not isinstance(name, str):
            raise TypeError(f"a member's name should be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name can't be empty or contain a dot, but got '{name}'")
        if name not in getattr(self, table) and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists")

    def __store(self, table: str, name: str, value: Any) -> None:
        for hook in list(REGISTRATION_HOOKS[table].values()):
            replacement = hook(self, name, value)
            value = value if replacement is None else replacement
        getattr(self, table)[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self.__check_name("_parameters", name)
        if param is None:
            self._parameters[name] = None
        elif _checked(name, param, Parameter, "Parameter").grad_fn is not None:
            raise ValueError(f"Cannot assign non-leaf Tensor to parameter '{name}'; compute it in forward() instead")
        else:
            self.__store("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not trained. Only persistent buffers are in `state_dict()`."""
        self.__check_name("_buffers", name)
        self.__store("_buffers", name, _checked(name, tensor, Tensor, "Tensor"))
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self.__check_name("_modules", name)
        self.__store("_modules", name, _checked(name, module, ModuleTree, "Module"))

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path. The empty path is this module."""
        module: Any = self
        for name in target.split(".") if target else ():
            module = getattr(module, name)
            if not isinstance(module, ModuleTree):
                raise AttributeError(f"`{name}` in `{target}` is not an nn.Module")
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Replaces the module at a dotted path. Unless `strict`, the path's last name may be new."""
        if not target or not isinstance(module, ModuleTree):
            raise ValueError(f"set_submodule needs a path and a Module, but got '{target}' and {type(module).__name__}")
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        path, _, name = target.rpartition(".")
        parameter = getattr(self.get_submodule(path), name)
        if not isinstance(parameter, Parameter):
            raise AttributeError(f"`{target}` is not an nn.Parameter")
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        path, _, name = target.rpartition(".")
        buffers = self.get_submodule(path)._buffers
        if name not in buffers:
            raise AttributeError(f"`{target}` is not a buffer")
        return buffers[name]

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module, then all beneath it, parents first."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, joined(prefix, name), remove_duplicate)

    def __named_tensors(self, table: str, prefix: str, recurse: bool, unique: bool) -> Iterator[tuple[str, Any]]:
        seen: set[int] = set()
        for path, module in self.named_modules(prefix=prefix, remove_duplicate=unique) if recurse else [(prefix, self)]:
            for name, tensor in getattr(module, table).items():
                if tensor is not None and not (unique and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield joined(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self.__named_tensors("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self.__named_tensors("_buffers", prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))


def _checked(name: str, value: Any, kind: type, expected: str) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"cannot assign a {type(value).__name__} to '{name}': a {expected} or None is expected")
    return value
