"""The torch ops behind an op: the opaque one that tracers see, and those that lowering puts in its place."""

import functools
import hashlib
import logging
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg

from opir import _torch
from opir.dispatch import table
from opir.dispatch.arguments import Args, tensors_in
from opir.dispatch.impl import NATIVE, Impl, Verdict
from opir.dispatch.selection import Choice, LoweredOrder, Order, Watcher
from opir.dispatch.state import STATE
from opir.errors import OpirError, RegistrationError
from opir.ir import gradients, inplace, registry
from opir.ir.definition import Definition
from opir.ir.schemas import Variant
from opir.ir.signature import Signature, is_keyword


class Lowered(NamedTuple):
    """What another process needs to define a lowered torch op again."""

    name: str
    op: Any
    providers: tuple[str, ...]
    certain: bool
    variant: tuple[int, ...]
    in_place: bool = False


log = logging.getLogger(__name__)
_LIBRARY = torch.library.Library("opir", "FRAGMENT")
_DERIVED: dict[tuple[str, Any], _torch.OpOverload] = {}
_ORDERS: dict[_torch.OpOverload, LoweredOrder] = {}
_LOWERED: dict[_torch.OpOverload, Lowered] = {}
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None) -> _torch.OpOverload:
    """Define `torch.ops.opir.<name>`. Without a fake it is visible: compilers trace through it."""
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"opir::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.opir, name).default


def free_name(name: str) -> str:
    """Names are joined from users' names, so another op or torch op may have this one."""
    while registry.get(name) or hasattr(torch.ops.opir, name):
        name += "_other"
    return name


def _define_once(name: str, meaning: Any, make: Callable[[str], _torch.OpOverload]) -> _torch.OpOverload:
    """The torch op that stands for `meaning`."""
    with table.LOCK:
        if (name, meaning) not in _DERIVED:
            _DERIVED[name, meaning] = make(free_name(name))
        return _DERIVED[name, meaning]


def _define_opaque(
    name: str, op: Definition, variant: Variant, order: Callable[[], Order], expected: Impl | None
) -> _torch.OpOverload:
    signature = op.signature

    def kernel(*given: Any) -> Any:
        args, key, _ = signature.describe_all(*given)
        route = order().route(args, key)
        result = route.run(args)
        return tuple(map(_not_a_view, result)) if signature.returns_tuple else _not_a_view(result)

    def fake(*given: Any) -> Any:
        _check_current(name, op, signature)
        return op.fake(signature.complete(given))

    def own_backward(args: Args) -> gradients.Backward | None:
        impl = expected
        if impl is None and any(candidate.backward for candidate in order().impls):
            # Every provider's gradient is right, so where the choice is open, native's serves.
            first, *others = select_while_tracing(order(), args).candidates
            impl = None if others else first
        return _opaque_backward(op, impl) if impl and impl.backward else None

    def kernel_runner(args: Args) -> Callable[..., Any] | None:
        """Where a built-in kernel may serve this call: how to run the ops of its backward on the same provider."""
        if _torch.is_fake(args[0]):
            impl = select_while_tracing(order(), args).candidates[0]
        else:
            args, key, _ = signature.describe_all(*args)
            impl = key and order().route(args, key).impl
        return functools.partial(_run_on, impl.provider) if impl and impl.kernels else None

    torch_op = define(name, signature.schemas.whole(variant), kernel, fake)
    gradients.register(torch_op, op, own_backward, kernel_runner, _LIBRARY)
    return torch_op


def _check_current(name: str, op: Definition, signature: Signature) -> None:
    """The torch op of a replaced definition runs the new one, as long as that takes the same arguments."""
    if op.signature is not signature and op.signature.python != signature.python:
        raise OpirError(
            f"torch.ops.opir.{name} has the parameters that {op.name} had before it was replaced. "
            "Call the op itself, and trace or export again what still holds this torch op."
        )


def _not_a_view(output: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd refuses in-place changes to a view that was made inside an op, even one of a temporary."""
    return output.detach() if output is not None and _torch.is_autograd_view(output) else output


def _run_on(provider: str, op: Definition, *args: Any) -> Any:
    # Not by priority: a backward runs outside the caller's blocks, and often on another thread.
    impls = [op.impls[provider], op.impls[NATIVE]]
    return fixed_op(f"{op.name}__{provider}_or_native", op, impls, None, args)(*args)


def _opaque_backward(op: Definition, impl: Impl) -> gradients.Backward:
    """A provider's own backward may launch kernels, so it too is an op that tracers do not enter."""
    name = f"{op.name}__{impl.provider}__backward"
    signature = op.signature

    def kernel(grads: Any, *given: Any) -> Any:
        return gradients.from_provider(impl, grads, signature.complete(given))

    def fake(_grads: Any, *given: Any) -> Any:
        return [tensor.new_empty(tensor.shape) for tensor in tensors_in(given)]

    schema = f"(Tensor?[] output_grads, {signature.schemas.parameters(())}) -> Tensor[]"
    return _define_once(name, impl, lambda name: define(name, schema, kernel, fake))


def issue_torch_ops(op: Definition, replacing: bool) -> None:
    """Give the op its own torch ops, which select a provider at each call.

    They are not overloads of one name: PyTorch aborts at exit if several overloads have the same parameters.
    """
    name = f"{op.name}_own" if is_keyword(op.name) else registry.torch_name(op.name)
    if replacing:
        # PyTorch's caches on disk know an op by its name alone, so no other process may have used this one.
        name = f"{op.name}__{uuid.uuid4().hex[:12]}"
    if hasattr(torch.ops.opir, name):
        raise RegistrationError(f"torch.ops.opir.{name} is taken. Choose another name with register_op(name=...).")
    signature = op.signature

    def order() -> Order:
        _check_current(name, op, signature)
        return op.order(STATE.priorities)

    def named(variant: Variant) -> str:
        return (
            name if variant is None else free_name("_".join([f"{name}__exact", *(signature.names[n] for n in variant)]))
        )

    op._torch_ops = {each: _define_opaque(named(each), op, each, order, None) for each in signature.schemas.variants}
    op.torch_op, op._revision = op._torch_ops[None], registry.revision()
    registry.add_torch_ops(op, op._torch_ops.values())


def torch_op_for(op: Definition, args: Args) -> _torch.OpOverload:
    """The one of the op's own torch ops that passes `args` on unchanged."""
    variant = op.signature.variant(args)
    return op.torch_op if variant is None else op._torch_ops[variant]


def call(op: Definition, *args: Any) -> Any:
    return torch_op_for(op, args)(*args)


def call_for_export(op: Definition, *args: Any) -> Any:
    """Call the torch op that the process which loads the program will have, with arguments that can be stored."""
    signature, variant = op.signature, op.signature.variant(args)
    if dtypes := signature.schemas.dtypes:
        variant = (*(variant or ()), *dtypes)
        args = tuple(str(arg) if place in dtypes and arg is not None else arg for place, arg in enumerate(args))
    return (op._first_torch_ops if signature.python == op._first_signature.python else op._torch_ops)[variant](*args)


def watch(torch_op: Any, watcher: Watcher) -> None:
    """Tell `watcher` if a provider that was chosen for this lowered op declines at run time."""
    if torch_op in _ORDERS:
        _ORDERS[torch_op].watch(watcher)


def select_while_tracing(order: Order, args: Args) -> Choice:
    """`order.select` on arguments that may be fake. It adds no guard: a question that needs one stays open."""
    if not any(map(_torch.is_fake, tensors_in(args))):
        return order.select(args)

    def ask(impl: Impl, args: Args) -> Verdict | None:
        if not impl.availability:
            return impl.availability
        try:
            with _torch.no_new_guards(args):
                return impl.accepts(args)
        except (_torch.NeedsGuard, RuntimeError, TypeError) as error:
            # It read a symbolic size, a value or an address. A true fault raises again at run time.
            log.debug("%r decides at run time: %s", impl, error)
            return None

    return order.select(args, ask)


def lowered_op(order: Order, choice: Choice, args: Args) -> _torch.OpOverload:
    """The torch op that runs `choice`. Its name hashes all that a compiler keeps of it, so no cache can be stale.

    Native is visible, so that Inductor fuses it. Any other provider is opaque and is asked again at run time,
    with the rest of the list behind it, since a guard does not cover all that a predicate can read.
    """
    op, first = order.op, choice.candidates[0]
    rest = order.impls[order.impls.index(first) :]
    needs_gradient = any(tensor.requires_grad for tensor in tensors_in(args))
    traced = first.provider == NATIVE and (op.role is None or op.role.traces_native)
    native_code = _native_code(op, args) if traced or needs_gradient else None
    visible = traced and native_code is not None
    certain = len(choice.candidates) == 1
    schema = op.signature.schemas.whole(op.signature.variant(args) or ())
    fingerprint = [schema, native_code]
    if not visible:
        with _torch.faking(args):
            outputs = [out if out is None else (out.shape, out.dtype) for out in op.signature.unpack(op.fake(args))]
        fingerprint += [repr(outputs), order.text, repr(certain)]
    digest = hashlib.sha256(repr(fingerprint).encode()).hexdigest()[:12]
    name = f"{op.name}__{first.provider}_{digest}"
    if visible:
        run = op.impls[NATIVE].runner(args)
        return _define_once(name, op.torch_op, lambda name: define(name, schema, lambda *given: run(given), None))
    return fixed_op(name, op, rest, first if certain else None, args)


def updating_op(order: Order, choice: Choice, args: Args) -> _torch.OpOverload:
    """`lowered_op` for `op.inplace`: it declares that it writes the op's state, and returns the new tensors."""
    return _updating(lowered_op(order, choice, args))


def _updating(lowered: _torch.OpOverload) -> _torch.OpOverload:
    name, rest, known = f"{lowered.overloadpacket.__name__}_inplace", _ORDERS[lowered], _LOWERED[lowered]
    op = known.op
    schema = op.signature.schemas.parameters(known.variant)
    fresh = [number for number, state in enumerate(op.inplace_names) if state is None]
    for number, state in enumerate(filter(None, op.inplace_names)):
        schema = re.sub(rf"Tensor(?=\?? {state}\b)", f"Tensor(a{number}!)", schema)

    def new_tensors(outputs: Sequence[Any]) -> Any:
        # PyTorch cannot functionalise an op that writes and has an optional result.
        like = next(output for output in outputs if output is not None)
        found = tuple(like.new_empty(0) if outputs[number] is None else outputs[number] for number in fresh)
        return found[0] if len(found) == 1 else found or None

    def kernel(*given: Any) -> Any:
        args, key, _ = op.signature.describe_all(*given)
        return new_tensors(inplace.run(op, rest.route(args, key), args))

    def fake(*given: Any) -> Any:
        return new_tensors(op.fake(op.signature.complete(given)))

    schema = f"({schema}) -> ({', '.join(['Tensor'] * len(fresh))})"
    torch_op = _define_once(name, op.torch_op, lambda name: define(name, schema, kernel, fake))
    _ORDERS[torch_op], _LOWERED[torch_op] = rest, known._replace(in_place=True)
    return torch_op


def fixed_op(name: str, op: Definition, impls: Sequence[Impl], expected: Impl | None, args: Args) -> _torch.OpOverload:
    """A torch op for calls like this one, which tries `impls` whatever the priority."""
    return _fixed(name, op, impls, expected, op.signature.variant(args) or ())


def _fixed(
    name: str, op: Definition, impls: Sequence[Impl], expected: Impl | None, variant: tuple[int, ...]
) -> _torch.OpOverload:
    known = Lowered(name, op, tuple(impl.provider for impl in impls), expected is not None, variant)

    def make(name: str) -> _torch.OpOverload:
        order = LoweredOrder(op, impls, certain=expected is not None)
        torch_op = _define_opaque(name, op, variant, lambda: order, expected)
        _ORDERS[torch_op], _LOWERED[torch_op] = order, known
        return torch_op

    # A composed op's native is made anew for each order, and the name covers what it does.
    return _define_once(name, (op.torch_op, variant, *(impl for impl in impls if impl.provider != NATIVE)), make)


def lowered_as(target: Any) -> Lowered | None:
    """What this graph node's target is, if it is an opaque torch op that lowering has made."""
    return _LOWERED.get(target)


def define_again(known: Lowered, order: Order) -> _torch.OpOverload:
    """The torch op that lowering has made of `order`, in this process or in another."""
    by_name = {impl.provider: impl for impl in order.impls}
    impls = [by_name[provider] for provider in known.providers]
    torch_op = _fixed(known.name, known.op, impls, impls[0] if known.certain else None, known.variant)
    return _updating(torch_op) if known.in_place else torch_op


def _native_code(op: Definition, args: Args) -> str | None:
    """What native traces to on these fake arguments, helpers in other files included. None if it cannot be traced."""

    leaves, structure = _torch.tree_flatten(args)
    traced = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | torch.SymInt)}

    def native(*inputs: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(traced, inputs, strict=True))
        return op.impls[NATIVE].runner(args)(_torch.tree_unflatten(list(given.values()), structure))

    try:
        graph = _torch.trace(native, _torch.tree_map_only(torch.Tensor, torch.Tensor.detach, list(traced.values())))
    except Exception:
        if not op.has_own_fake:
            raise
        return None
    constants = [getattr(graph, node.target) for node in graph.graph.find_nodes(op="get_attr")]
    # An op that native calls stays one node here, and yet its fake and its backward are compiled in.
    nested = [
        _native_code(inner, inner.signature.complete(map_arg(node.args, lambda given: given.meta["val"])))
        for node in graph.graph.nodes
        if (inner := registry.op_of(node.target)) and inner is not op
    ]
    code = [module.code for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    return repr((code, [_torch.values_of(constant) for constant in tensors_in(constants)], nested))
