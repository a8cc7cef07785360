"""Makes a function a differentiable torch operator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_library = torch.library.Library("unitfast", "DEF")
# A thread has further dispatch keys while a mode, a transform or a tracer is active.
_USUAL_KEYS = sum(
    torch._C.DispatchKeySet(key).raw_repr()
    for key in (torch._C.DispatchKey.BackendSelect, torch._C.DispatchKey.ADInplaceOrView)
)
_PLAIN = {type(None), bool, int, float, torch.dtype}


def _flatten(items: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for item in items:
        flat += item if isinstance(item, list) else (item,)
    return flat


def _needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    return bool(
        torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS
        or torch.autograd._profiler_enabled()
        or torch.overrides.has_torch_function(tensors)
        or not {*map(type, tensors)} <= {Tensor, nn.Parameter}
        or any(map(Tensor.is_neg, tensors))
        or any(map(Tensor._is_zerotensor, tensors))  # has no memory; sgn gives it as a gradient
    )


def _no_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("unitfast's kernels have no second derivative: use unitfast.reference for that")


class Operator:
    """Registers `run(fake, *arguments)` as an operator and as its shape function.

    A plain eager call goes straight to `run`: on a small input, the dispatcher's trips in and out of
    Python would take longer than the kernels.
    """

    def __init__(self, schema: str, run: Callable[..., Any]) -> None:
        self._name, self._run = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag]), run
        self._has_lists = schema.endswith("[]")  # autograd sees no tensor inside a list
        self._registered = getattr(torch.ops.unitfast, self._name).default
        _library.impl(self._name, lambda *arguments: run(False, *arguments), "CompositeExplicitAutograd")
        torch.library.register_fake(self._registered, lambda *arguments: run(True, *arguments), lib=_library)
        if self._name.endswith("_backward"):
            self.differentiate(lambda ctx, inputs, output: None, _no_second_derivative)

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Takes the `setup_context` and `backward` of `torch.library.register_autograd`."""
        torch.library.register_autograd(self._registered, backward, setup_context=save, lib=_library)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = self._run(False, *arguments)
            save(ctx, arguments, output)
            return output

        def flat_forward(ctx: Any, *flat: Any) -> Any:
            return tuple(forward(ctx, *flat[-1]))

        def flat_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
            needs = ctx.needs_input_grad
            ctx.needs_input_grad = needs[:-1]  # the last input is not the operator's
            try:
                results = backward(ctx, gradients)
            finally:
                ctx.needs_input_grad = needs  # a retained graph comes here again
            return (*_flatten(results), None)

        pair = (flat_forward, flat_backward) if self._has_lists else (forward, backward)
        methods = {"forward": staticmethod(pair[0]), "backward": staticmethod(pair[1])}
        self._function: Any = type(self._name, (torch.autograd.Function,), methods)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._registered(*arguments)
        flat = _flatten(arguments) if self._has_lists else arguments
        tensors = [item for item in flat if type(item) not in _PLAIN]
        if _needs_dispatcher(tensors):
            return self._registered(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return self._function.apply(*flat, arguments) if self._has_lists else self._function.apply(*flat)
        return self._run(False, *arguments)


def needed_only(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    return tuple([gradient if need else None for gradient, need in zip(gradients, needs, strict=True)])
