"""Which sections a report has, for each family and task."""

import re

import pytest
import torch
from torch import nn

import interp
from interp.errors import UnsupportedError
from interp.models.family import FAMILIES, Family, Sizes
from interp.models.records import update_record
from interp.viz.reports.contents import Exhibit
from interp.viz.reports.sections import describe_model, sections_for_family, sections_for_task
from tests.helpers import RunningMax, random_model

GENERIC = ["Accuracy", "Where it breaks"]


class Table(nn.Embedding):
    """Looks each token's logits up."""


@pytest.fixture
def table_family():
    class TableFamily(Family):
        name = "table"

        @staticmethod
        def accepts(model):
            return isinstance(model, Table)

        @property
        def sizes(self):
            tokens, outputs = self.model.weight.shape
            return Sizes(tokens, outputs, positions=100, width=outputs)

        def site_axes(self, length):
            return {}

    yield TableFamily
    FAMILIES.remove(TableFamily)


@pytest.fixture
def write(tmp_path):
    return lambda model, task=None: interp.report(model, tmp_path / "r.html", task).read_text()


def table_for(task):
    return Table.from_pretrained(torch.eye(len(task.vocab)))


def transformer_for(task):
    tokens = len(task.vocab)
    return random_model(d_vocab=tokens, d_vocab_out=tokens, n_ctx=task.seq_len)


def headings(page):
    return re.findall(r'<h2 id="section-\d+">(.*?)</h2>', page)


@pytest.mark.parametrize("task", [RunningMax(), interp.get_task("search", vertices=9)])
def test_a_third_family_gets_the_generic_sections(table_family, write, task):
    page = write(table_for(task), task)
    assert headings(page) == GENERIC
    assert f"A table, on the task {task.name}." in page and "of answers right" in page


def test_a_third_family_with_no_task_is_asked_for_one(table_family, write):
    page = write(table_for(RunningMax()))
    assert headings(page) == GENERIC and page.count("Not shown: This model records no task") == 2


def test_a_family_and_a_task_register_their_own_sections(table_family, write):
    class Quiet(RunningMax):
        pass

    def weights(subject):
        axes = {"token": range(7), "output": range(7)}
        yield Exhibit(interp.Labelled("Table", subject.model.weight, axes).plot(), "All of it.")

    describe_model.register(table_family, lambda family: "A look-up table")
    sections_for_family.register(table_family, lambda family: {"Weights": weights})
    sections_for_task.register(Quiet, lambda task, family: {"Only this": weights})
    model = table_for(RunningMax())
    page = write(model, RunningMax())
    assert headings(page) == ["Weights"] and "A look-up table, on" in page and "All of it." in page
    assert headings(write(model, Quiet())) == ["Only this"]


@pytest.mark.parametrize("task", [None, RunningMax()])
def test_a_broken_model_is_one_error(write, task):
    model = random_model()
    model.unembed.W_U.data.fill_(torch.nan)
    with pytest.raises(UnsupportedError, match="NaN"):
        write(model, task)


def test_a_failure_is_drawn_though_the_answer_is_not_a_vertex(write):
    task = interp.get_task("search", vertices=9)
    model = transformer_for(task)
    model.unembed.b_U.data[task.vocab.index("E")] = 100
    assert "<figcaption>The worst failure, shrunk.</figcaption>" in write(model, task)


def test_a_search_transformer_that_is_given_its_task_gets_the_whole_report(write):
    task = interp.get_task("search", vertices=9)
    model = transformer_for(task)
    given = write(model, task)
    assert interp.record_of(model).task is None
    update_record(model, task=task)
    captions = re.compile(r"<figcaption>(.*?)</figcaption>", re.DOTALL)
    assert captions.findall(given) == captions.findall(write(model))
    assert "Path merging" in headings(given) and "Not shown" not in given
