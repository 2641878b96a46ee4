"""A component's options are its signature: checking and describing both follow from it."""

import functools
import inspect
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from rl_core._errors import UsageError, did_you_mean
from rl_core._sources import run_defaults

_P = ParamSpec("_P")
_R = TypeVar("_R")
_PLAIN = (bool, int, float, str)
_SEQUENCES = (list, tuple, Sequence)


@dataclass(frozen=True)
class Option:
    """One parameter. `default` is `inspect.Parameter.empty` where it is `required`."""

    name: str
    annotation: Any
    default: Any
    doc: str
    may_be_preset: bool = False
    """Whether a subclass from another package passes it on, and so may change its default."""

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @functools.cached_property
    def choices(self) -> tuple[Any, ...]:
        """The types that it may have: those of a union, or else its one, without their bounds."""
        return tuple(_choices(self.annotation))

    def means_none(self, value: object) -> bool:
        """Whether `value` is the word "none", given where None can stand and text cannot."""
        if not (isinstance(value, str) and value.lower() == "none"):
            return False
        if self.annotation is Any:
            return isinstance(self.default, int | float)
        return type(None) in self.choices and str not in self.choices

    def check(self, value: Any, label: str) -> Any:
        """`value` as the annotation's type. Only plain data is checked; objects pass as given."""
        if self.means_none(value):
            return None
        if self.annotation is not Any and type(value) not in _PLAIN:
            value = _from_numpy(value, whole_arrays=self._origin in _SEQUENCES)
        if not (_is_plain(value) or self._origin is typing.Literal) or self._adapter is None:
            return value
        import pydantic

        try:
            (result,) = self._adapter.validate_python([value])
        except pydantic.ValidationError as error:
            faults = [fault["msg"] for fault in error.errors()]
            # In a union, the bound that the value missed says more than the types it is not.
            faults = [fault for fault in faults if " than " in fault] or faults
            reason = ", or ".join(dict.fromkeys(re.sub("^Input ", "", f) for f in faults))
            raise UsageError(f"{label} = {reprlib.repr(value)}: {reason}") from None
        if isinstance(value, bool) and not isinstance(result, bool):
            raise UsageError(f"{label} = {value}: should be a number")
        return result

    @functools.cached_property
    def _origin(self) -> object:
        """The generic of its one type, such as `list`; None for a union."""
        return None if self.choices[1:] else typing.get_origin(self.choices[0])

    @functools.cached_property
    def _adapter(self) -> Any:
        import pydantic

        config = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        annotation: Any = self.annotation
        try:  # in a list, since pydantic takes no config for a bare dataclass or model
            return pydantic.TypeAdapter(list[annotation], config=config)
        except Exception:  # a type that pydantic cannot check, such as a static protocol
            return None


class Options(Mapping[str, Option]):
    """The parameters of a class or function that can be passed by name.

    A class that takes `**kwargs` inherits the keyword-only parameters of its base class. Where
    it leaves none to inherit, it is `open` and takes any name. If it takes `*args` too, and needs
    no object of its own, it inherits the base class's required and None parameters, as optional.

    Args:
        target: The class or function.
        skip: How many of its first parameters to leave out, as its caller passes them by position.
    """

    def __init__(self, target: Callable[..., Any], *, skip: int = 0) -> None:
        self._options: dict[str, Option] = {}
        self.open = passes_all = False
        packages = set()
        for depth, (function, doc) in enumerate(_constructors(target)):
            parameters = list(inspect.signature(function).parameters.values())
            if isinstance(target, type):
                del parameters[0]
            kinds = {p.kind for p in parameters}
            passed = [p for p in parameters[:skip] if p.kind <= p.POSITIONAL_OR_KEYWORD]
            parameters = parameters[len(passed) :]
            adds = any(p.kind is p.KEYWORD_ONLY and p.name not in self for p in parameters)
            if depth and not adds and inspect.Parameter.VAR_KEYWORD not in kinds:
                break
            docs = _argument_docs(doc)
            packages.add(str(getattr(function, "__module__", "")).partition(".")[0])
            preset = bool(depth) and (len(packages) > 1 or "." not in function.__module__)
            for p in parameters:
                inherited = passes_all and (p.default is p.empty or p.default is None)
                positional = p.kind is p.POSITIONAL_OR_KEYWORD and (inherited or not depth)
                if p.kind is p.KEYWORD_ONLY or positional:
                    default = None if positional and depth else p.default
                    option = Option(
                        p.name, _hint(p, function), default, docs.get(p.name, ""), preset
                    )
                    self._options.setdefault(p.name, option)
            # One that asks for an object, such as `module`, may make its base's arguments from it.
            asks = any(x.required and x.annotation not in _PLAIN for x in self.values())
            passes_all = (
                inspect.Parameter.VAR_POSITIONAL in kinds and (passes_all or not depth) and not asks
            )
            self.open = inspect.Parameter.VAR_KEYWORD in kinds
            if not self.open:
                break

    def __getitem__(self, name: str) -> Option:
        return self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)

    def check(self, values: Mapping[str, Any], *, owner: str, prefix: str = "") -> dict[str, Any]:
        """`values` in their declared types, or a `UsageError` for the first that is wrong.

        Messages call the component `owner`, and put `prefix` before an option's name.
        """
        result = dict(values)
        for name, value in values.items():
            if name in self:
                result[name] = self[name].check(value, prefix + name)
            elif not self.open:
                hint = did_you_mean(name, self)
                raise UsageError(f"{owner} has no option {prefix + name!r}. {hint}")
        return result


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate a function or `__init__` so that direct calls are checked as `make` checks them."""
    options = functools.cache(lambda: Options(function))
    parameters = inspect.signature(function).parameters.values()
    places = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = {x.name for x in parameters if x.default is x.empty and x.kind not in variadic}

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        owner = function.__qualname__
        if function.__name__ == "__init__":
            owner = type(args[0]).__name__
            if not options().open and kwargs.keys() - options().keys():
                Options(type(args[0])).check(kwargs, owner=owner)  # suggests a subclass's too
        named = options().check(kwargs, owner=owner)
        if function.__name__ == "__init__":
            named = run_defaults(function) | named
        if missing := required - {*places[: len(args)], *named}:
            error = TypeError(f"missing a required argument: {min(missing)!r}")
            error.add_note(
                f"A recipe gives {owner} only what its constructor names; to pass on its base "
                "class's arguments, let it take *args and **options."
            )
            raise error
        given: Any = list(args)
        for index, name in enumerate(places[: len(args)]):
            if option := options().get(name):
                given[index] = option.check(args[index], name)
        return function(*given, **named)

    return wrapper


def _constructors(target: Callable[..., Any]) -> Iterator[tuple[Callable[..., Any], str]]:
    """The function that takes the arguments, with its docs; for a class, then its bases'."""
    if not isinstance(target, type):
        yield target, inspect.getdoc(target) or ""
        return
    for cls in target.__mro__:
        init = vars(cls).get("__init__")
        # Protocols have a placeholder, and nn.Module's takes **kwargs only to refuse them.
        if inspect.isfunction(init) and init.__module__ not in (
            "typing",
            "torch.nn.modules.module",
        ):
            yield init, f"{inspect.cleandoc(cls.__doc__ or '')}\n{inspect.getdoc(init) or ''}"


def _hint(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    try:  # one at a time, so that a name imported only for type checkers spoils only its own
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def _argument_docs(doc: str) -> dict[str, str]:
    """The entries of a docstring's `Args:` section."""
    section = re.search(r"^Args:\n((?: +.*\n?)+)", doc, re.MULTILINE)
    entries = re.findall(
        r"^ {4}(\w+)(?: \(.*?\))?: (.*(?:\n {5,}.*)*)", section[1] if section else "", re.MULTILINE
    )
    return {name: " ".join(text.split()) for name, text in entries}


def _choices(annotation: Any) -> Iterator[Any]:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        yield from _choices(inner[0])
    elif origin in (typing.Union, types.UnionType):
        yield from (choice for member in inner for choice in _choices(member))
    else:
        yield annotation


def _from_numpy(value: Any, *, whole_arrays: bool) -> Any:
    """NumPy's numbers as Python's, so that they are checked as those are."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist() if whole_arrays or not value.ndim else value
    if type(value) in (list, tuple) and any(type(x).__module__ == "numpy" for x in value):
        return type(value)(_from_numpy(item, whole_arrays=False) for item in value)
    return value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.values()))
    return (
        value is None
        or isinstance(value, bool | int | float | str)
        or type(value).__module__ == "datetime"
    )
