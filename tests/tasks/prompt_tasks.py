"""Small tasks with prompts, each with a slow description that shares no code with the package."""

import itertools

import torch

import interp


class Reverse(interp.PromptTask):
    vocab = "abc>"
    prompt = ("abc", "abc", "abc", ">")
    answer_length = 3

    def complete(self, prompts):
        return prompts[:, :3].flip(1)

    @staticmethod
    def slowly():
        return {f"{''.join(x)}>": "".join(x)[::-1] for x in itertools.product("abc", repeat=3)}


class Sorting(interp.PromptTask):
    vocab = "01234:"
    prompt = ("01234", "01234", "01234", ":")
    answer_length = 3
    distinct = True

    def complete(self, prompts):
        return prompts[:, :3].sort(1).values

    @staticmethod
    def slowly():
        return {f"{''.join(x)}:": "".join(sorted(x)) for x in itertools.permutations("01234", 3)}


class Subtraction(interp.PromptTask):
    """It has a rule, and answers with outputs that are in another order than its tokens."""

    vocab = "-=0123"
    outputs = "3210"
    prompt = ("0123", "0123", "-", "0123", "0123", "=")
    answer_length = 2

    def _difference(self, prompts):
        return (prompts * torch.tensor([4, 1, 0, -4, -1, 0])).sum(1)

    def allows(self, prompts):
        return self._difference(prompts) >= 0

    def complete(self, prompts):
        difference = self._difference(prompts)
        return 3 - torch.stack([difference // 4, difference % 4], dim=1)

    @staticmethod
    def slowly():
        text = [f"{number // 4}{number % 4}" for number in range(16)]
        return {f"{text[a]}-{text[b]}=": text[a - b] for a in range(16) for b in range(a + 1)}


class Palindrome(interp.PromptTask):
    """A classifier."""

    vocab = "xyz?"
    outputs = "ny"
    prompt = ("xyz", "xyz", "xyz", "xyz", "?")

    def complete(self, prompts):
        return (prompts[:, :4] == prompts[:, :4].flip(1)).all(1)

    @staticmethod
    def slowly():
        words = map("".join, itertools.product("xyz", repeat=4))
        return {f"{word}?": "y" if word == word[::-1] else "n" for word in words}


class Overlapping(interp.PromptTask):
    """Distinct tokens at positions whose choices differ, but overlap."""

    vocab = "abcd"
    prompt = ("abc", "bcd", "abcd")
    distinct = True

    def complete(self, prompts):
        return prompts.amin(1)

    @staticmethod
    def slowly():
        triples = itertools.product("abc", "bcd", "abcd")
        return {"".join(x): min(x) for x in triples if len(set(x)) == 3}


PROMPT_TASKS = (Reverse, Sorting, Subtraction, Palindrome, Overlapping)


def prompt_texts(task, toks):
    return [
        "".join(task.vocab[token] for token in row[: len(task.prompt)]) for row in toks.tolist()
    ]


def changed(kind, **attributes):
    return type(kind.__name__, (kind,), attributes)()


class Deduplicated(interp.PromptTask):
    """Its answers are padded, and the padding is not scored."""

    vocab = "abc>_"
    prompt = ("abc", "abc", "abc", ">")
    answer_length = 3

    def complete(self, prompts):
        rows = [list(dict.fromkeys(row[:3])) for row in prompts.tolist()]
        return [row + [4] * (3 - len(row)) for row in rows]

    def counts(self, toks):
        return super().counts(toks) & (self.label(toks) != 4)
