"""The logit lens: what a Transformer would answer if it stopped after each layer."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.circuits.terms import Gathered, asked_axes, gather, name_of_logit, require_room
from interp.errors import UnsupportedError
from interp.models.exactness import require_agreement
from interp.models.requests import Part, Request
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.pieces import checked_fold
from interp.models.transformer.sites import stream_sites
from interp.models.vocabulary import Vocabulary
from interp.results import Figure, Labelled
from interp.tasks.batch import Batch

WHAT = "The logit lens"


@dataclass(frozen=True, repr=False, eq=False)
class LogitLens(Labelled):
    """`values[layers, batch, position, output]`: the logits if the model stopped after so many.

    A call with a `target` has no output axis, and one with a `position` has no position axis.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> lens = interp.logit_by_layer(model, "?abac", "b", "a", position=-1)
    >>> bool(lens[2] > 0)
    True

    Attributes:
        inputs: Those that were run, with their lengths.
        vocabulary: The text of their tokens.
        counted: The places that summaries are a mean over.
    """

    inputs: Batch
    vocabulary: Vocabulary
    counted: Bool[Tensor, "batch ..."]

    def plot(self, batch: int = 0) -> Figure:
        """With a target, its logit by layer. Without, the likeliest output and its probability.

        Args:
            batch: Which input, if the figure shows positions or outputs.
        """
        return self._figure(batch=batch)

    def measures(self) -> dict[str, float]:
        """The target's mean after each layer; or how often the answer is already the final one."""
        counted = self.values[:, self.counted]
        if "output" in self.axes:
            answers = counted.argmax(-1)
            counted = answers == answers[-1]
        means = counted.double().mean(1).tolist()
        return {f"after {layers} layers": mean for layers, mean in enumerate(means)}

    def preview(self) -> pd.DataFrame:
        heading = "share that have the final answer" if "output" in self.axes else "mean"
        return pd.DataFrame({"layers": self.axes["layers"], heading: self.measures().values()})


def logit_lens(family: TransformerFamily, request: Request) -> LogitLens:
    """Each stream goes through the model's final norm, with its own scale, and the unembedding."""
    folded = checked_fold(family, WHAT, [Piece.UNEMBEDDING], request.batch.length)
    if not folded.layers:
        raise UnsupportedError("The model has no layers to stop after.")
    sites = stream_sites(len(folded.layers))
    unembed = folded.unembed.columns(request.columns)
    require_room(folded, request, len(sites))

    def read(part: Part) -> Gathered:
        logits, streams = family.run(part.toks, sites)
        by_layer = torch.stack([unembed(streams[x][:, part.readout.positions]) for x in sites])
        own = part.readout.narrow(logits)
        require_agreement(family, WHAT, by_layer[-1], own)
        return part, part.readout.pick(by_layer), part.readout.pick(own)

    values, _ = gather(folded, request, len(sites), map(read, request.parts(family.rows_per_chunk)))
    axes = {"layers": range(len(sites)), **asked_axes(family, request)}
    places = request.averaged(family.task).places
    return LogitLens(
        title=f"{name_of_logit(request).capitalize()} after each layer",
        values=values.view([len(each) for each in axes.values()]),
        axes=axes,
        inputs=request.batch,
        vocabulary=family.vocabulary(),
        counted=places if request.positions is None else places.any(1),
    )
