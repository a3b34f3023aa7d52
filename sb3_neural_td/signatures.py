"""The parameters of functions and classes, which may be a user's."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """By their names. The annotations may name what is imported only under ``TYPE_CHECKING``, so they need not resolve."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
