"""The recipe of every shipped checkpoint, and the default one for a user's task."""

from dataclasses import replace

from interp.errors import InputError, unknown
from interp.models.pair.model import PairConfig
from interp.models.transformer.masks import Mask
from interp.tasks import get_task
from interp.tasks.base import Task
from interp.tasks.first_unique import FirstUnique
from interp.tasks.search.layout import PAD
from interp.tasks.search.task import SearchTask
from interp.training.pair_recipe import PairRecipe
from interp.training.recipe import Recipe
from interp.training.search_transformer_recipe import SearchTransformerRecipe
from interp.training.transformer_recipe import TransformerRecipe

_FIRST_UNIQUE = TransformerRecipe(task=FirstUnique(), checks=((3000, 0.999),))

_GROKKING = TransformerRecipe(
    task=get_task("modular-addition"),
    n_layers=1,
    n_heads=4,
    d_model=128,
    d_mlp=512,
    act_fn="relu",
    normalization_type=None,
    embedding_std=0.09,
    matrix_gain=1.0,
    batch_size="all",
    optimizer="adamw",
    weight_decay=1.0,
    clip=None,
    warmup=10,
    decay=0,
    steps=1000,
    snapshots=(50, 100, 200, 300, 350, 400, 500, 700),
    checks=((1000, 0.999),),
)

_PROPAGATOR = PairRecipe(
    task=SearchTask(49),
    config=PairConfig("propagator", pool=256),
    sizes=((13, 0.6), (49, 0.4)),
    steps=1800,
    checks=((400, 0.97), (1800, 0.998)),
    attempts=20,
)

_OR_JOIN = PairRecipe(
    task=SearchTask(49),
    config=PairConfig("or", looped=True),
    sizes=((13, 0.5), (25, 0.35), (49, 0.15)),
    steps=2500,
    checks=((600, 0.9), (2500, 0.997)),
)


def _shallow(layers: int) -> PairRecipe:
    """Trained on lookaheads past 2^layers, so that the depth sets the limit and not the data."""
    return PairRecipe(
        task=SearchTask(41),
        config=PairConfig("sum", layers),
        sizes=((13, 0.5), (25, 0.25), (41, 0.25)),
        max_lookahead={2: 8, 3: 12, 4: None}[layers],
        steps=4000 if layers == 4 else 6000,
        checks=((1000, 0.75),),
    )


RECIPES: dict[str, Recipe] = {
    "first-unique": _FIRST_UNIQUE,
    "first-unique-no-self": replace(_FIRST_UNIQUE, masks=(Mask("no-self-attention", layer=0),)),
    "addition": TransformerRecipe(
        task=get_task("addition"),
        d_model=48,
        weight_decay=0.1,
        steps=10_000,
        checks=((10_000, 0.999),),
    ),
    "sorted-list": TransformerRecipe(
        task=get_task("sorted-list"), n_layers=1, n_heads=2, d_model=96, checks=((3000, 0.999),)
    ),
    "maximum": TransformerRecipe(
        task=get_task("maximum"),
        n_layers=1,
        n_heads=1,
        d_model=32,
        normalization_type=None,
        checks=((3000, 0.999),),
    ),
    "modular-addition": _GROKKING,
    "propagator": _PROPAGATOR,
    "propagator-robust": replace(
        _PROPAGATOR, damping=0.8, combs=0.1, steps=2400, checks=((400, 0.97), (2400, 0.998))
    ),
    "or-join": _OR_JOIN,
    "looped-sum": replace(
        _OR_JOIN, config=PairConfig("sum", looped=True), checks=((600, 0.8), (2500, 0.98))
    ),
    "pair-state": PairRecipe(
        task=SearchTask(49),
        config=PairConfig("sum", layers=8),
        sizes=((13, 0.3), (25, 0.3), (49, 0.4)),
        checks=((600, 0.9), (3000, 0.992)),
    ),
    **{f"pair-state-{layers}": _shallow(layers) for layers in (2, 3, 4)},
    "search-transformer": SearchTransformerRecipe(
        task=SearchTask(31),
        masks=(Mask("padding-keys", token=31 + PAD),),
        n_layers=6,
        n_heads=2,
        d_model=96,
        d_mlp=192,
        rate=0.007,
        batch_size=48,
        steps=4000,
        checks=((2000, 0.7), (4000, 0.99)),
    ),
}


def recipe_for(choice: str | Task | Recipe) -> Recipe:
    """A shipped recipe by its name, a small Transformer for a task, or a recipe as it is."""
    if isinstance(choice, Recipe):
        return choice
    if isinstance(choice, Task):
        return TransformerRecipe(task=choice)
    if isinstance(choice, type):
        raise InputError(
            f"{choice.__name__} is a class. Pass one made from it: {choice.__name__}()."
        )
    if choice not in RECIPES:
        raise unknown("recipe", choice, RECIPES)
    return RECIPES[choice]
