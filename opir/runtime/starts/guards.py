"""The guards of a saved start: the questions that Dynamo's guards ask, and the answers that the trace had."""

import collections
import functools
import hashlib
import itertools
import operator
import re
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from opir import _torch, errors
from opir.runtime.starts.portraits import (
    code_digest,
    digest,
    is_plain,
    is_versioned,
    portrait,
    whole_digest,
    with_nested,
)

_CODE = (type, types.FunctionType, types.ModuleType)
_LONGEST_TEXT = 120
_INSTALLED = ("<frozen ", str(Path(errors.__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@attrs.frozen
class _Traced:
    """Code objects, by their digests. Few are asked about that have one of the names."""

    names: frozenset[str]
    digests: frozenset[str]

    def __contains__(self, code: Any) -> bool:
        return code.co_name in self.names and code_digest(code) in self.digests


@attrs.define(slots=False)
class Guards:
    """Checks whether a trace holds for a call, in any process. Its pickle has no object that this process has found."""

    values: list[str]
    questions: list[str]
    layouts: list[tuple[Any, Any]]
    """Of the tensors, which the last questions ask for."""
    traced: _Traced
    program: types.CodeType
    """It gives what the questions ask for; or, with `every`, all the values."""
    scope: dict[str, Any]
    answers: list[str] = attrs.Factory(list)
    others: dict[str, Any] = attrs.Factory(dict)
    """The modes in force, the code, and which of the objects are the same."""
    files: dict[str, str] = attrs.Factory(dict)
    """The digests of the files of traced code that `others` does not cover."""
    foreign_ops: dict[str, str] = attrs.Factory(dict)
    """The digests of users' torch ops in the graph."""
    sizes: types.CodeType = compile("True", "<sizes>", "eval")

    def __attrs_post_init__(self) -> None:
        self._quick: Callable[[Any, Any, Any], bool | None] | None = None
        self._names = _torch.guard_helpers() | {"G": self.scope}
        self._ask = types.FunctionType(self.program, self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = attrs.asdict(self, recurse=False) | {"scope": _torch.saved_scope(self.scope)}
        return Guards, tuple(_torch.SavedCode(v) if type(v) is types.CodeType else v for v in fields.values())

    @classmethod
    def observed(cls, asked: _torch.Questions, given: Mapping[str, Any]) -> "Guards":
        """The guards that ask these questions, with the answers that hold now."""
        lists = ", ".join(f"[{', '.join(each)}]" for each in (asked.same, asked.equal, asked.tensors))
        lines = [f"v{number} = {expression}" for number, expression in enumerate(asked.values)]
        every = ", ".join(f"v{number}" for number in range(len(lines)))
        source = "\n ".join(["def ask(L, every):", *lines, f"return [{every}] if every else ({lists})"])
        program = compile(source, "<guards>", "exec").co_consts[0]
        traced = _Traced(frozenset(c.co_name for c in asked.traced), frozenset(map(code_digest, asked.traced)))
        scope = {name: asked.scope[name] for name in _torch.globals_named(asked.values)}
        questions = [*asked.same, *asked.equal, *asked.tensors]
        guards = cls(asked.values, questions, list(asked.tensors.values()), traced, program, scope)
        same, equal, tensors = guards._ask(given, False)
        code = _torch.find_code(same, traced, ())
        for name, held in (*code.found(), *zip(questions, same, strict=False)):
            if _torch.is_taken_for_constant(held) and not is_versioned(held):
                raise _torch.CannotSave(f"nothing guards the result of {guards._spelled(name)}")
        guards.answers = guards._answers(same, equal, tensors)
        guards.others = _others(same, tensors, guards._ask(given, True), code) | asked.modes
        covered = {id(inner) for function in code.functions for inner in with_nested(function.__code__)}
        for other in (other for other in asked.traced if id(other) not in covered):
            if other.co_filename not in guards.files:
                guards.files[other.co_filename] = _file_digest(other.co_filename)
            if not other.co_filename.startswith(_INSTALLED) and not _is_in_its_file(other):
                raise _torch.CannotSave(f"the code of {other.co_name} is not that in {other.co_filename}")
        return guards

    def add_sizes(self, asked: _torch.Questions) -> None:
        """Add Dynamo's guards on dynamic sizes, which it has only after the compile."""
        if not (expressions := asked.size_guards()) and any(None in sizes for sizes, _ in self.layouts):
            raise _torch.CannotSave("Dynamo does not show its guards on the sizes")
        self.scope.update({name: asked.scope[name] for name in _torch.globals_named(expressions)})
        self.sizes = compile(" and ".join(f"({each})" for each in ("True", *expressions)), "<sizes>", "eval")

    @property
    def digest(self) -> str:
        """The end of the start's file name, so that a start that is traced again takes the place of its older file."""
        others = sorted((self.others | self.files | self.foreign_ops).items())
        return digest(self.answers, others, self.sizes.co_code, self.sizes.co_consts)

    def difference(self, given: Mapping[str, Any], explain: bool = True) -> str | None:
        """What is not as it was in the trace, if anything. Without `explain`, the text may not say what."""
        try:
            found = self._ask(given, False)
        except Exception as error:
            line = error.__traceback__.tb_next.tb_lineno - 2  # type: ignore[union-attr]
            return f"{self._spelled(self.values[line]) if line < len(self.values) else 'an attribute'} is missing"
        try:
            is_same = self._quick(*found) if self._quick else None
            if is_same is False and not explain:
                return "something has changed"
            if not is_same and (why := self._compare(given, *found)):
                return why
            return None if eval(self.sizes, self._names, {"L": given}) else "the sizes of the inputs differ"
        except Exception as error:  # a comparison runs users' code
            return reason(error)

    def _answers(self, same: Sequence[Any], equal: Sequence[Any], tensors: Sequence[Any]) -> list[str]:
        distinct = {id(held): held for held in (*same, *equal)}
        texts = {identity: portrait(held) for identity, held in distinct.items()}
        kinds = [_torch.tensor_kind(held, *layout) for held, layout in zip(tensors, self.layouts, strict=True)]
        return [texts[id(held)] for held in (*same, *equal)] + kinds

    def _compare(self, given: Mapping[str, Any], same: list[Any], equal: list[Any], tensors: list[Any]) -> str | None:
        """By what the objects are. If they pass, later calls need only show the same objects."""
        answers = self._answers(same, equal, tensors)
        if answers != self.answers:
            place = next(itertools.compress(itertools.count(), map(operator.ne, answers, self.answers)))
            return changed(self._spelled(self.questions[place]), self.answers[place], answers[place])
        code = _torch.find_code(same, self.traced, ())
        others = _others(same, tensors, self._ask(given, True), code) | _torch.modes_in_force()
        if names := differing(self.others, others):
            name = min(names, key=lambda name: name not in others or name not in self.others)
            return changed(name, self.others.get(name), others.get(name))
        if file := next((name for name, known in self.files.items() if _file_digest(name) != known), None):
            return f"{file} has changed"
        if op := next((name for name, known in self.foreign_ops.items() if _op_digest(name) != known), None):
            return f"the torch op {op} has changed"
        self._quick = functools.partial(
            _is_as_before,
            (same, equal, len(set(map(id, tensors))), answers, _torch.modes_in_force()),
            (_code_guard(code), _torch.modes_guard(), _torch.tensors_guard(tensors, self.layouts)),
        )
        return None

    def _spelled(self, expression: str) -> str:
        """As a user would write it."""
        while re.search(pattern := r"(?<![\w.'])v(\d+)\b(?!')", expression):
            expression = re.sub(pattern, lambda found: self.values[int(found[1])], expression)
        expression = re.sub(r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]", r".\1", expression)
        return re.sub(r"\b[LG]\['(?:__import_)?(\w+)'\]", lambda found: found[1].replace("_dot_", "."), expression)


def _code_guard(code: _torch.TracedCode) -> Callable[[], bool]:
    """With the functions' defaults, which torch 2.11 does not guard."""
    in_place, defaults = _torch.code_guard(code), [(function, function.__defaults__) for function in code.functions]
    return lambda: in_place(None) and all(function.__defaults__ is held for function, held in defaults)


def _is_as_before(before: Any, guards: Any, same: list[Any], equal: list[Any], tensors: list[Any]) -> bool | None:
    """None if only a whole comparison can tell."""
    (was_same, was_equal, distinct, answers, modes), (code_holds, modes_hold, tensors_hold) = before, guards
    has_same_code = True
    for place in itertools.compress(itertools.count(), map(operator.is_not, same, was_same)):
        # A property may make a new number or tuple at each call.
        if portrait(same[place]) != answers[place]:
            return False
        has_same_code &= not isinstance(same[place], _CODE) and type(same[place]) is not object
    if equal != was_equal or len(set(map(id, tensors))) != distinct:
        return False
    if not modes_hold():
        return None if _torch.modes_in_force() == modes else False
    if not tensors_hold(*tensors):
        return None if distinct < len(tensors) else False  # it refuses any tensor that is given twice
    return (has_same_code and code_holds()) or None


def reason(error: Exception) -> str:
    """For a report: why a start cannot be saved or used."""
    text = str(error).partition("\n")[0]
    return text if isinstance(error, _torch.CannotSave) else f"opir met an error ({type(error).__name__}: {text})"


def _others(
    same: Sequence[Any], tensors: Sequence[Any], values: Sequence[Any], code: _torch.TracedCode
) -> dict[str, Any]:
    places = collections.defaultdict(set)
    for name, held in code.found():
        places[name].add(portrait(held))
    for name, text in _attributes(values, code):
        places[name].add(text)
    first: dict[int, int] = {}
    objects = [held for held in same if isinstance(held, _CODE) or type(held) is object]
    pattern = [first.setdefault(id(held), len(first)) for held in (*objects, *tensors)]
    found = {name: ", ".join(sorted(texts)) for name, texts in places.items()}
    return found | {"which objects are shared": digest(pattern)}


def _attributes(values: Sequence[Any], code: _torch.TracedCode) -> Iterator[tuple[str, str]]:
    """Dynamo guards neither every class's constants, nor that an attribute is absent from every kind of object."""
    names, kinds = _names_in(code.functions), {held if isinstance(held, type) else type(held) for held in values}
    for base in {base for kind in kinds for base in kind.__mro__}:
        for name in names.intersection(vars(base)):
            if not name.startswith("_" if is_versioned(base) else "__") and not callable(held := vars(base)[name]):
                yield f"{base.__module__}.{base.__qualname__}.{name}", repr(held) if is_plain(held) else "present"
    # A library's code may name attributes that it has set in an eager call.
    if names := _names_in(function for function in code.functions if not is_versioned(function)):
        yield "the set of attributes", digest([_present(held, names) for held in values])


def _names_in(functions: Iterable[types.FunctionType]) -> set[str]:
    """All that they may use as the name of an attribute."""
    codes = [inner for function in functions for inner in with_nested(function.__code__)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}


def _present(held: Any, names: set[str]) -> list[str]:
    """Those of the names that the object itself has; or all that it has, if the code may list them."""
    if isinstance(held, type) or (isinstance(held, _CODE) and is_versioned(held)):
        return []
    try:
        own = object.__getattribute__(held, "__dict__")
    except AttributeError:
        return []
    found = {*own, *_torch.registered_names(held)}
    is_listed = not isinstance(held, (Tensor, *_CODE)) and not names.isdisjoint(("vars", "__dict__"))
    return sorted(found if is_listed else {name for name in found & names if not name.startswith("__")})


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The names under which the two hold different things, in the order of `one`."""
    return [name for name in {**one, **other} if one.get(name) != other.get(name)]


def changed(name: str, was: Any, now: Any) -> str:
    if was is None or now is None:
        return f"{name} is {'new' if was is None else 'gone'}"
    if any(len(text) > _LONGEST_TEXT or re.search(r"[0-9a-f]{12}", text) for text in map(str, (was, now))):
        return f"{name} has changed"
    return f"{name} was {was}, and is {now}"


def _is_in_its_file(code: types.CodeType) -> bool:
    """The file may have been edited since it was imported."""
    try:
        whole = compile(Path(code.co_filename).read_bytes(), code.co_filename, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return False
    return code in with_nested(whole)


def _op_digest(name: str) -> str | None:
    try:
        return whole_digest(*_torch.what_is_compiled_of(name))
    except (AttributeError, _torch.CannotSave):
        return None


def _file_digest(name: str) -> str:
    try:
        return hashlib.sha256(Path(name).read_bytes()).hexdigest()
    except OSError:
        return ""
