"""Follows the results of norms through a forward pass, and packs what autograd saves.

A recipe belongs to a storage, so it serves every view of it. As a function mode the recorder sees
each call that the model makes, and so knows what a new tensor follows from. Below that, autocast
and operations in place make copies of their own, which it knows by their autograd nodes.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pynorm.torch import _private
from pynorm.torch._norm import Norm
from pynorm.torch._recompute import _functions, _norms
from pynorm.torch._recompute._functions import COPIES, QUERIES, READERS, REPEATED
from pynorm.torch._recompute._values import (
    Geometry,
    Input,
    Kept,
    Packed,
    Recipe,
    RecipeInPlace,
    Saved,
    Value,
    View,
    current_stream,
)
from pynorm.torch._routes import _kernel, _metadata
from pynorm.torch._tensors import are_plain, has_values

_MOST_DEPTH = 16  # reading a longer chain would bring back much of the model at once
_MOST_COPIED = 0.75  # of a result's bytes, in the inputs that its recipe has to hold
_COPYING_NODES = ("ToCopyBackward0", "CloneBackward0")


class Recorder(TorchFunctionMode):
    """It is also the pack hook. `outer` are the hooks that were there before, if any."""

    leaves_norms_alone = True

    def __init__(self, outer: tuple[Any, Any] | None) -> None:
        super().__init__()
        self.outer = outer
        self._recipes = weakref.WeakKeyDictionary[torch.UntypedStorage, Recipe]()
        self._inputs = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Input]]()
        self._is_busy = False  # in a call, whose inner calls are not the model's
        self._arguments: Sequence[Tensor] = ()  # of that call, if it is a known one
        self._pending: list[tuple[Tensor, Saved]] | None = None  # perhaps its own result
        self._saved_by_norm: list[tuple[Tensor, Saved]] | None = None

    def forget(self) -> None:
        """Or a result that outlives the context would keep its norm's input."""
        self._recipes.clear()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if is_dynamo_compiling() or self._is_busy or function in QUERIES:
            return function(*arguments, **keywords)
        tensors = [e for e in _functions.leaves((arguments, keywords)) if isinstance(e, Tensor)]
        is_step = function in REPEATED or function in COPIES
        is_known = (is_step or function in READERS) and "out" not in keywords
        # Another mode may change what a call computes. But both runs of a checkpoint must agree.
        is_known = is_known and (self.outer is not None or not _private.is_watched())
        with _private.without_subclasses():
            is_known = is_known and all(map(_is_dense, tensors))
            if not is_known:
                self._before_writing(tensors, is_seen=False)
            elif _functions.writes_in_place(function, keywords):
                self._before_writing(tensors[:1] if arguments else tensors, is_seen=True)
        with self._busy(tensors if is_known else ()):
            if is_known and is_step and torch.is_grad_enabled():
                return self._step(function, arguments, keywords, tensors)
            return function(*arguments, **keywords)

    def _before_writing(self, tensors: list[Tensor], is_seen: bool) -> None:
        """Leaves nothing to depend on their values. `is_seen`: their versions will move."""
        for tensor in tensors:
            if tensor.is_nested or not _private.has_storage(tensor):
                continue
            storage = tensor.untyped_storage()
            inputs = self._inputs.pop(storage, ())
            recipe = None if is_seen else self._recipes.pop(storage, None)
            if not inputs and recipe is None:
                continue
            with _private.without_function_modes(), torch.inference_mode(False):
                for each in inputs:
                    each.keep_a_copy(storage)
                if recipe is not None:
                    recipe.give_way_to(storage)

    @contextlib.contextmanager
    def _busy(self, arguments: Sequence[Tensor]) -> Iterator[None]:
        before = self._is_busy, self._arguments
        self._is_busy, self._arguments = True, arguments
        try:
            yield
        finally:
            self._is_busy, self._arguments = before

    def _view_of(self, tensor: Tensor) -> View | None:
        """None unless a recipe makes its values as they are now."""
        # A detached result may be needed after the norm's input has been given up.
        is_attached = tensor.requires_grad and _is_dense(tensor)
        recipe = self._recipes.get(tensor.untyped_storage()) if is_attached else None
        if recipe is None or recipe.dtype is not tensor.dtype or recipe.version.has_changed():
            return None
        return (
            View(recipe, Geometry.of(tensor)) if recipe.stream == current_stream(tensor) else None
        )

    def _note(self, y: Tensor, recipe: Recipe | None) -> None:
        if recipe is not None and recipe.depth <= _MOST_DEPTH:
            self._recipes[y.untyped_storage()] = recipe

    def run_norm(
        self, apply: Callable[..., Any], x: Tensor, weight: Any, bias: Any, call: Any
    ) -> Any:
        """`apply` makes the norm's autograd node."""
        if self._is_busy:  # as in a backward pass, where no call would be seen
            return apply(x, weight, bias, call)
        route, norm, operands = call
        norm = _norms.repeatable(norm)
        # Going through this mode would double the cost of the call. Others must still see it.
        unseen = _private.without_function_modes if route is _kernel else contextlib.nullcontext
        with unseen(), self._busy(()):
            self._saved_by_norm = saved = list[tuple[Tensor, Saved]]()
            try:
                results = apply(x, weight, bias, (route, norm, operands))
            finally:
                self._saved_by_norm = None
            self._note_norm(
                norm, {"x": x, "weight": weight, "bias": bias, **operands}, results, saved
            )
        return results

    def _note_norm(self, norm: Norm, inputs: Any, results: Any, saved: Any) -> None:
        def view_of(tensor: Tensor) -> View | None:
            content = next((e.content for given, e in saved if given is tensor), None)
            if not isinstance(content, Value):
                return content
            value = Input(content, tensor)
            self._inputs.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(value)
            return View(value, Geometry.of(tensor))

        y = results[0] if isinstance(results, tuple) else results
        if saved and are_plain(y, *inputs.values()) and y.numel():
            self._note(y, _norms.recipe_for(norm, inputs, results, view_of))

    def _step(self, function: Any, arguments: Any, keywords: Any, tensors: list[Tensor]) -> Any:
        """A call whose result gets a recipe, if some of its inputs have one."""
        inputs = tensors[: len(arguments[:1])] if function in COPIES else tensors
        with _private.without_subclasses():
            views = list(map(self._view_of, inputs))
        if not any(views):
            return function(*arguments, **keywords)
        self._pending = pending = list[tuple[Tensor, Saved]]()
        try:
            y = function(*arguments, **keywords)
        finally:
            self._pending = None
        with _private.without_subclasses():
            if isinstance(y, Tensor) and y.requires_grad and y.device == inputs[0].device:
                if function in COPIES:
                    again: Any = _functions.copy_like(y)
                else:
                    again = _functions.repeated(function, arguments, keywords)
                self._note(y, again and self._recipe_for(y, again, inputs, views))
            for tensor, saved in pending:
                self._fill(saved, tensor, self._view_of(tensor))
        return y

    def _recipe_for(self, y: Tensor, again: Any, inputs: list[Tensor], views: Any) -> Recipe | None:
        storage = y.untyped_storage()
        before = views[0] and views[0].value
        is_in_place = y is inputs[0] and before is not None and before.version.has_changed()
        is_new = all(each.untyped_storage() is not storage for each in inputs)
        if not (is_in_place or (is_new and storage.nbytes() == y.nbytes)):
            return None
        others = [each for each, view in zip(inputs, views, strict=True) if view is None]
        if sum(each.nbytes for each in others) > _MOST_COPIED * y.nbytes:
            return None
        sources = [view or self._copy_of(each) for each, view in zip(inputs, views, strict=True)]
        if is_in_place:
            return RecipeInPlace(again, sources, before.geometry, y)
        return Recipe(again, sources, Geometry.of(y), y)

    def _copy_of(self, tensor: Tensor) -> View:
        """The model is free to change the original, which autograd need not have saved."""
        copy = tensor.detach().clone()
        return View(self._kept(copy), Geometry.of(copy))

    def _kept(self, tensor: Tensor) -> Value:
        return Kept(tensor) if self.outer is None else Packed(tensor, self.outer)

    def __call__(self, tensor: Tensor) -> Saved:
        saved = Saved()
        with self._busy(self._arguments):
            # Any other backward pass, such as an autograd.Function's, may write to what it saved.
            is_known = self._arguments or self._saved_by_norm is not None
            view = (self._view_of(tensor) or self._view_of_copy(tensor)) if is_known else None
            if view is None and self._pending is not None:
                self._pending.append((tensor, saved))
            else:
                self._fill(saved, tensor, view)
        if self._saved_by_norm is not None:
            self._saved_by_norm.append((tensor, saved))
        return saved

    def _view_of_copy(self, tensor: Tensor) -> View | None:
        """For a copy of an argument, which the running call has made for itself."""
        if not self._arguments or type(tensor) is not Tensor:
            return None
        copy = _private.base(tensor)
        node = copy.grad_fn
        if node is None or node.name() not in _COPYING_NODES or _private.version(copy):
            return None
        arguments = list(filter(_is_dense, self._arguments))
        if any(each.untyped_storage() is copy.untyped_storage() for each in arguments):
            return None
        for each in arguments:
            is_source = (each.grad_fn, each.output_nr) == node.next_functions[0]
            if is_source and each.device == copy.device and (view := self._view_of(each)):
                self._note(
                    copy, Recipe(_functions.copy_like(copy), [view], Geometry.of(copy), copy)
                )
                break
        return self._view_of(tensor)

    def _fill(self, saved: Saved, tensor: Tensor, view: View | None) -> None:
        if view is None:
            saved.content = self._kept(tensor)
            saved.content.add_readers(1)
            return
        saved.content, recipe = view, view.value
        assert isinstance(recipe, Recipe)
        recipe.add_readers(1)
        if self.outer is None:  # under other hooks autograd need not follow a change either
            saved.version = recipe.version
            recipe.savers.add(saved)

    @staticmethod
    def unpack(saved: Saved) -> Tensor:
        if saved.version is not None:
            saved.version.check()
        return saved.content.read()


def _is_dense(tensor: Tensor) -> bool:
    is_plain = has_values(tensor) if _metadata.is_carrier(tensor) else are_plain(tensor)
    return is_plain and not tensor.is_nested and tensor.layout is torch.strided
