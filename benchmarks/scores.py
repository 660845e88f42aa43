"""The figures of the manual that are not timings."""

import os
import statistics
from pathlib import Path

import interp
from interp.models.family import family_of
from interp.models.scoring import score
from tests.helpers import shuffled_reference

REFERENCE = os.environ.get("INTERP_REFERENCE_DIR")


def _right(model, size, **settings):
    task = interp.get_task("search", **settings)
    right = score(family_of(model), task, task.sample(size, seed=2027).toks).right
    return f"{right.double().mean():.2%} of {size:,}"


def checkpoints():
    for name in interp.shipped_models():
        model = interp.load_model(name)
        task, training = interp.record_of(model).task, interp.record_of(model).training
        print(f"\n{name}: {training['examples']:,} examples in {training['seconds']:.0f} s")
        if task.name != "search":
            print(interp.evaluate(model, size=100_000, seed=2027).summary())
            continue
        print("balanced", _right(model, 2000, vertices=task.vertices))
        print("random", _right(model, 2000, vertices=task.vertices, graphs="random", test=True))
        if "propagator" in name:
            print("combs to lookahead 40", _right(model, 1000, vertices=121, graphs="comb"))
            print("1,000 vertices", _right(model, 300, vertices=1000))
        sizes = {
            "propagator": (49, 125, 250),
            "propagator-robust": (49, 125, 250),
            "or-join": (49, 125),
            "looped-sum": (49, 125),
            "pair-state": (49,),
        }
        for size in sizes.get(name, ()) if REFERENCE else ():
            toks, random = shuffled_reference(Path(REFERENCE), size)
            right = score(
                family_of(model), interp.get_task("search", vertices=size), toks
            ).right.double()
            print(
                f"authors' {size}: {right[~random].mean():.2%}, random {right[random].mean():.2%}"
            )


def training():
    for seed in range(5):
        record = interp.record_of(interp.train("propagator", seed, progress=False)).training
        print(f"seed {seed}: {record['examples']:,} examples, {record['attempt']} restarts")


def attacks():
    sources = ["first-unique", *([f"{REFERENCE}/first_unique_char_model.pt"] if REFERENCE else [])]
    for source in sources:
        model = interp.load_model(source, task="first-unique")
        print(f"\n{Path(source).name}: the worst confusion found by seeds 0 to 4")
        for budget in (2000, 20_000):
            for head in (None, "1.0", "1.1", "1.2"):
                options = {"budget": budget, "goal": "confusion", "overload": head}
                worst = [
                    interp.find_adversarial(model, seed=seed, **options)[0].margin
                    for seed in range(5)
                ]
                print(
                    f"{budget}, {head}: mean {statistics.mean(worst):.1f}, weakest {max(worst):.1f}"
                )
    print(interp.harden(interp.load_model("first-unique"), progress=False))
