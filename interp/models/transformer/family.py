"""Transformers as the generic tools see them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import CheckpointError, InputError, InterpError, UnsupportedError
from interp.models.copies import same_predictions
from interp.models.family import Family, Header, Model, Sizes, Weights
from interp.models.hooks import Activations, Edit, Hooks
from interp.models.transformer import hugging_face, masks, modules, state_dicts, versions
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import (
    build_transformer,
    can_fold,
    fold_and_centre,
    weight_shapes,
)
from interp.models.transformer.config_fields import IRRELEVANT, fields_of
from interp.models.transformer.exporting import export_transformer
from interp.models.transformer.interface import PaddingTokenizer, Transformer
from interp.models.transformer.padding import outside_padding
from interp.models.transformer.sites import BY_NEURON, IN_THE_MLP, PATCHABLE_AXES, stream_sites
from interp.models.vocabulary import Vocabulary
from interp.models.weights import require_weights
from interp.sites import Site
from interp.tasks.base import Task
from interp.tasks.batch import Batch
from interp.tasks.inputs import EMPTY, Inputs, NamedInput, require_text, to_batch

LIBRARY_HOOKS = ("transformer_lens.model_bridge.", "transformers.", "accelerate.", masks.__name__)


class TransformerFamily(Family):
    """A `HookedTransformer` or a `TransformerBridge`."""

    name = "Transformer"
    advice = "dla_by_path, path_merging and patch"
    works_in_place = False
    checkpoint_kind = "transformer"
    suffixes = (".pt", ".pth")

    model: Transformer

    @staticmethod
    def accepts(model: object) -> bool:
        return versions.is_transformer(model)

    @cached_property
    def sizes(self) -> Sizes:
        model = self.model
        return Sizes(
            tokens=len(model.embed.W_E),
            outputs=model.unembed.W_U.shape[1],
            positions=model.cfg.n_ctx,
            width=model.cfg.d_model,
        )

    def site_axes(self, length: int) -> dict[Site, tuple[str, ...]]:
        cfg = self.model.cfg
        return {
            hook.at(layer): axes
            for layer in range(cfg.n_layers)
            for hook, axes in PATCHABLE_AXES.items()
            if not (cfg.attn_only and hook in IN_THE_MLP)
        }

    def state_sites(self, length: int) -> list[Site]:
        return stream_sites(self.model.cfg.n_layers) if self.model.cfg.n_layers else []

    def require_fit(self, task: Task) -> None:
        super().require_fit(task)
        if task.shows_answers and not self.is_causal:
            raise InputError(
                f"The model and the task do not match: inputs of {task.name} hold their answers "
                "after the prompt, and a model with bidirectional attention could read them there."
            )

    @cached_property
    def is_bridge(self) -> bool:
        return versions.is_bridge(self.model)

    # Reading inputs. A task comes before a tokenizer, and its inputs have no padding.

    @property
    def tokenizer(self) -> PaddingTokenizer | None:
        return getattr(self.model, "tokenizer", None) if self.task is None else None

    def read(self, inputs: Inputs) -> Batch:
        if self.tokenizer is not None:
            adds_bos = bool(self.model.cfg.default_prepend_bos)
            inputs = to_batch(
                inputs, self.encode, partial(outside_padding, self.tokenizer, adds_bos)
            )
        return super().read(inputs)

    def encode(self, text: str | NamedInput) -> Int[Tensor, "1 pos"]:
        if self.tokenizer is None:
            return super().encode(text)
        if not (prompt := require_text(text)):
            raise InputError(EMPTY)
        return self.model.to_tokens(prompt, truncate=False)

    def vocabulary(self) -> Vocabulary:
        if self.tokenizer is None:
            return super().vocabulary()
        return Vocabulary(self.sizes.tokens, tokenizer=self.tokenizer)

    def outputs(self, length: int = 0) -> Vocabulary:
        if self.tokenizer is None:
            return super().outputs(length)
        return Vocabulary(self.sizes.outputs, tokenizer=self.tokenizer)

    def show(self, toks: Int[Tensor, " pos"]) -> str:
        if self.tokenizer is None:
            return super().show(toks)
        return self.tokenizer.decode(toks.tolist())

    # Running

    @property
    def is_causal(self) -> bool:
        return versions.is_causal(self.model)

    @property
    def rounds_to_float32(self) -> bool:
        return modules.rounds_to_float32(self.model)

    @cached_property
    def hooks(self) -> Hooks:
        # A bridge does not list all the modules of the model that it wraps.
        roots = [self.model, self.model.original_model] if self.is_bridge else [self.model]
        return Hooks(roots, LIBRARY_HOOKS)

    def logits(
        self, toks: Int[Tensor, "batch pos"], **options: Any
    ) -> Float[Tensor, "batch pos out"]:
        if self.is_bridge:
            return self.model(toks, **options)
        if getattr(self.model.tokenizer, "padding_side", None) == "left":
            options["attention_mask"] = torch.ones_like(toks)  # It would guess at one.
        with self._fresh_alibi():
            return self.model(toks, **options)

    @contextmanager
    def _fresh_alibi(self) -> Iterator[None]:
        """A HookedTransformer keeps its longest input's bias, and cuts a shifted one from that."""
        has_alibi = self.model.cfg.positional_embedding_type == "alibi"
        kept = {block.attn: block.attn.alibi for block in self.model.blocks} if has_alibi else {}
        try:
            for attention in kept:
                attention.alibi = None
            yield
        finally:
            for attention, bias in kept.items():
                attention.alibi = bias

    def activations(self, toks: Int[Tensor, "batch pos"], sites: Collection[Site]) -> Activations:
        """A HookedTransformer stops after the last layer that is asked about."""
        layers = [site.layer for site in sites if site.layer is not None]
        may_stop = layers and len(layers) == len(sites)
        if not may_stop or self.is_bridge or self.hooks.users_places:
            return super().activations(toks, sites)
        return self.run(toks, sites, stop_at_layer=max(layers) + 1).activations

    def largest_activation(self, length: int) -> int:
        patterns = self.model.cfg.n_heads * length**2
        return max(patterns, super().largest_activation(length))

    def in_float64(self) -> Self:
        precise = super().in_float64()
        precise.model.cfg.dtype = torch.float64
        return precise

    def require_patchable(self, toks: Int[Tensor, "1 pos"], site: Site) -> None:
        has_neurons = modules.weight_of(self.model, f"blocks.{site.layer}.mlp.W_out") is not None
        if site.name in BY_NEURON and not has_neurons:
            raise UnsupportedError("This kind of MLP has no one layer of neurons. Patch mlp_out.")
        # One token attends to itself whatever its query, so it cannot show that a site is read.
        if self.is_bridge and toks.shape[1] > 1 and not self._reads_back(toks, site):
            raise UnsupportedError(
                f"This model shows {site} but never reads it back, so a patch there would do "
                "nothing. Patch a site before it or after it."
            )

    def _reads_back(self, toks: Int[Tensor, "1 pos"], site: Site) -> bool:
        """NaN gets through weights of zero, and finite numbers through a step that drops NaN."""
        spoilers: list[Edit] = [
            lambda x: torch.full_like(x, torch.nan),
            lambda x: 1 - 3 * x.flip(-1),
        ]
        with self.inspecting():
            unspoilt = self.logits(toks)
            for spoil in spoilers:
                with self.hooks.editing({site: spoil}):
                    if not self.logits(toks).equal(unspoilt):
                        return True
        return False

    # Files

    def settings(self) -> object:
        fields = sorted(fields_of(self.model.cfg).items())
        return [field for field in fields if field[0] not in IRRELEVANT], masks.masks_of(self.model)

    def describe(self) -> tuple[Header, Weights]:
        """As an `Architecture`, unless it wraps a Hugging Face model that would lose by that."""
        if not hugging_face.can_export(self.model):
            return self._as_architecture()
        with suppress(InterpError):
            described = self._as_architecture()
            if self._comes_back(*described):
                return described
        described = self._as_hugging_face()
        if getattr(self.model, "compatibility_mode", False) and not self._comes_back(*described):
            raise CheckpointError(
                "a copy of it differs, perhaps because compatibility mode changed more than its "
                "weights. Save it before enable_compatibility_mode(), and call that after loading."
            )
        return described

    def _comes_back(self, header: Header, weights: Weights) -> bool:
        """Whether these rebuild a model with the probabilities that this one has without hooks."""
        try:
            rebuilt = self.rebuild(header, {name: each.cpu() for name, each in weights.items()})
        except CheckpointError:
            return False
        with self.hooks.users_set_aside():
            return same_predictions(self, TransformerFamily(rebuilt))

    def _as_architecture(self) -> tuple[Header, Weights]:
        architecture, weights = export_transformer(self.model)
        return {"architecture": architecture.settings(), "masks": self._mask_settings()}, weights

    def _as_hugging_face(self) -> tuple[Header, Weights]:
        description, weights = hugging_face.export_bridge(self.model)
        return {"hugging_face": description, "masks": self._mask_settings()}, weights

    def _mask_settings(self) -> list[Header]:
        return [asdict(mask) for mask in masks.masks_of(self.model)]

    @classmethod
    def rebuild(cls, header: Header, weights: Weights) -> Transformer:
        if "hugging_face" in header:
            model = hugging_face.build_bridge(header["hugging_face"], weights)
        else:
            architecture = Architecture(**header["architecture"])
            require_weights(weights, weight_shapes(architecture))
            model = build_transformer(architecture, weights)
        masks.attach_masks(model, [masks.Mask(**mask) for mask in header.get("masks", ())])
        return model

    @classmethod
    def read_config(cls, config: object, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return state_dicts.read_config(config, fields)

    @classmethod
    def read_file(cls, path: Path, stated: Mapping[str, Any] | None) -> tuple[Header, Weights]:
        return state_dicts.read_state_dict(path, stated)

    def folded(self, header: Header, weights: Weights) -> Model:
        if "hugging_face" in header:
            return self.model
        if not can_fold(Architecture(**header["architecture"]), self.dtype):
            return self.model
        folded = self.rebuild(header, weights)
        fold_and_centre(folded)
        # TransformerLens 3.9 folds a square W_in along the wrong axis, so the result is checked.
        return folded if same_predictions(self, TransformerFamily(folded)) else self.model
