"""The module that `prepare_qat` returns."""

from collections.abc import Container
from typing import Any, cast

import torch
from torch import Tensor

from octavo.accuracy.training_graph import as_trained, measure_anew, trainable_twin
from octavo.api.fixed_attributes import SealedModule
from octavo.errors import OctavoError
from octavo.graph.capture import CapturedGraph
from octavo.graph.capture.calls import with_signature
from octavo.graph.capture.inputs import graph_input
from octavo.graph.capture.module import model_result
from octavo.graph.capture.subject import plain_inference
from octavo.graph.capture.traits import Traits, adopt_attributes
from octavo.graph.watches import drop_watches
from octavo.program.input_sizes import read_sizes

# How an architecture's name ends, and the loss that transformers computes from its logits.
_HEADS = ("SequenceClassification", "TokenClassification", "ImageClassification", "MaskedLM")
_LOSSES = {f"For{head}": f"For{head}" for head in (*_HEADS, "CausalLM")}
_LOSSES["LMHeadModel"] = "ForCausalLM"


class TrainableModel(SealedModule):
    """Is called like the float model, and computes what `convert` will make of it.

    Its parameters are the weights, with batch norms folded in, and the scales.
    """

    is_measured: Tensor

    def __init__(self, observed: CapturedGraph, frozen: Container[str], is_measured: bool) -> None:
        super().__init__()
        observed.meta.pop("samples", None)  # Its float outputs are about to change.
        drop_watches(observed)  # Training learns what to clip.
        vars(self)["_observed"] = observed
        with plain_inference():
            self.graph = trainable_twin(observed, frozen)
            self.register_buffer("is_measured", torch.tensor(is_measured))
        self.forward = with_signature(self._run, observed.meta["forward"])
        adopt_attributes(self, observed.meta)
        self.train()
        self._fix_attributes(observed.meta["traits"].names, free=("_observed", "is_measured"))

    def observed(self) -> Any:
        """A graph as `prepare` gives, with the weights and scales as they are now."""
        if fixed := vars(self).get("_fixed"):
            fixed.check_contents()
        if self._forward_hooks or self._forward_pre_hooks:
            raise OctavoError(
                "The trainable model has a hook, which the converted one would not run. Remove "
                "it, and set it on the result of convert."
            )
        with plain_inference():
            return as_trained(vars(self)["_observed"], self.graph)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        observed = vars(self)["_observed"]
        interface, traits = observed.interface, observed.meta["traits"]
        targets = split_off_labels(traits, kwargs)
        traits.drop_idle_flags(kwargs)
        leaves = enumerate(interface.signature.bind(args, kwargs))
        tensors = [graph_input(interface, i, x, self.is_measured.device) for i, x in leaves]
        read_sizes(interface, [tensor.shape for tensor in tensors])
        if self.training and not self.is_measured:
            with plain_inference():
                measure_anew(observed, self.graph, args, kwargs)
                self.is_measured.fill_(True)
        result = model_result(interface.signature, self.graph.forward(*tensors))
        return _with_loss(result, targets, observed.meta) if targets else result


def split_off_labels(traits: Traits, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take out what a Hugging Face model needs only for its loss, which is not to be converted."""
    if _loss_name(traits) is None:
        return {}
    taken = {name: kwargs.pop(name, None) for name in ("labels", "num_items_in_batch")}
    return {} if taken["labels"] is None else taken


def _loss_name(traits: Traits) -> Any:
    name = traits.architecture or ""
    return next((loss for ending, loss in _LOSSES.items() if name.endswith(ending)), None)


def _with_loss(result: Any, targets: dict[str, Any], meta: dict[str, Any]) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    logits, function = result[0], cast(Any, LOSS_MAPPING[_loss_name(meta["traits"])])
    loss = function(
        logits=logits,
        pooled_logits=logits,
        vocab_size=logits.shape[-1],
        config=meta["config"],
        **targets,
    )
    return (loss, *result) if isinstance(result, tuple) else type(result)(loss=loss, **result)
