"""A reward and a set of prompts to start from."""

import random
import re
import unicodedata
from typing import Annotated, Any, Literal

from annotated_types import Interval

from rl_core import checked

_WORDS = """
apple river house table chair window garden forest mountain ocean island bridge castle village
city road train plane boat truck wheel engine door roof floor wall kitchen bed lamp clock mirror
bottle glass plate knife fork spoon bowl cup bread cheese butter milk sugar salt pepper rice
soup cake cookie candy honey lemon orange banana cherry grape tomato potato onion carrot corn
bean egg meat chicken fish horse sheep goat pig cow dog cat mouse rabbit wolf bear lion tiger
monkey snake frog bird duck eagle owl whale shark spider bee ant tree leaf flower grass seed
root branch stone rock sand mud dust snow rain wind storm cloud sun moon star planet fire smoke
ice water lake beach desert valley hill cave field farm school church market hotel hospital
prison museum library office factory tower tent king queen doctor teacher farmer soldier pilot
sailor judge lawyer artist singer baby child mother father sister brother uncle friend head hand
foot arm leg eye ear nose mouth tooth hair heart blood bone skin shirt coat hat shoe boot dress
belt ring watch bag box basket rope chain hammer nail sword shield arrow gun flag map book paper
pen pencil letter card coin money gold silver iron copper steel wood cotton silk wool leather
piano guitar drum bell song dance movie game ball toy doll camera phone radio computer screen
battery key lock ladder fence gate brick pipe candle blanket pillow towel soap brush coffee tea
wine beer juice pizza salad sauce winter summer spring morning night shadow dream ghost dragon
angel giant robot rocket ship harbor airport station ticket engineer nurse chef poet crown wing
tail feather shell nest wave jungle park street corner circle square diamond pearl crystal
magnet needle thread button pocket jacket helmet wagon barrel bucket carpet desk shelf oven
""".split()  # noqa: SIM905
_CONTAINERS = ["box", "jar", "bag", "chest", "drawer", "bottle", "case", "safe"]


@checked
def lastword(
    *,
    template: str = "List: {words}. The last word in the list is",
    count: Annotated[int, Interval(ge=1, le=1_000_000)] = 2000,
    length: Annotated[int, Interval(ge=1, le=50)] = 3,
    completions: bool = False,
    preferences: bool = False,
    evaluation: bool = False,
) -> list[dict[str, str]]:
    """Prompts that list some nouns, with the last one as their `answer`.

    Args:
        template: The prompt, in which `{words}` stands for the list.
        count: How many prompts to make.
        length: How many nouns each lists.
        completions: Give each a `completion` too, to imitate.
        preferences: Give each the last noun as `chosen`, and the first as `rejected`.
        evaluation: Draw from the fifth of the nouns that training never sees.
    """
    words, draw = _nouns(evaluation), random.Random(0).sample
    lists = [draw(words, length) for _ in range(count)]
    rows = [{"prompt": template.replace("{words}", ", ".join(x)), "answer": x[-1]} for x in lists]
    for row, nouns in zip(rows, lists, strict=True):
        if completions:
            row["completion"] = f" {nouns[-1]}"
        if preferences:
            row["chosen"], row["rejected"] = f" {nouns[-1]}", f" {nouns[0]}"
    return rows


@checked
def secrets(
    *, count: Annotated[int, Interval(ge=1, le=1_000_000)] = 2000, evaluation: bool = False
) -> list[dict[str, str]]:
    """Prompts that ask what is in a `container`. The `secret` is for the environment to tell.

    Args:
        count: How many prompts to make.
        evaluation: Draw the secrets from the fifth of the nouns that training never sees.
    """
    words, draw = _nouns(evaluation), random.Random(0)
    pairs = [draw.sample(_CONTAINERS, 2) for _ in range(count)]
    return [
        {
            "prompt": f"Question: what is in the {container} near the {other}?\nAction: open the",
            "container": container,
            "secret": draw.choice(words),
        }
        for container, other in pairs
    ]


class Secrets:
    """Two turns: naming the right container shows its secret, and only saying that is rewarded."""

    def reset(self, container: str, secret: str) -> None:
        self._container, self._secret, self._opened = container, secret, False

    def step(self, text: str) -> tuple[str, float, bool]:
        if self._opened:
            return "", float(text.strip() == self._secret), True
        self._opened = True
        found = self._secret if text.strip() == self._container else "nothing"
        return f"\nResult: {found}\nAnswer:", 0.0, False


def _nouns(evaluation: bool) -> list[str]:
    return [word for number, word in enumerate(_WORDS) if (number % 5 == 0) == evaluation]


class Match:
    """1 if the completion gives the answer in the prompt's row, else 0.

    Whole words and numbers are compared, without regard to case or punctuation.

    Args:
        column: The column that holds the answer.
        where: Whether the answer must be the whole completion, its start, its end or any part.
    """

    @checked
    def __init__(
        self,
        *,
        column: str = "answer",
        where: Literal["whole", "start", "end", "anywhere"] = "whole",
    ) -> None:
        self.column, self.where = column, where

    def __call__(self, /, completion: str, **columns: Any) -> float:
        answer = columns.get(self.column)
        wanted, found = _words("" if answer is None else str(answer)), _words(completion)
        if not wanted:
            raise ValueError(f"the row has no word or number under {self.column!r}")
        spare = len(found) - len(wanted)
        if self.where == "whole":
            return float(found == wanted)
        starts = {"start": [0], "end": [spare], "anywhere": range(spare + 1)}[self.where]
        return float(any(found[start : start + len(wanted)] == wanted for start in starts))


def _words(text: str) -> list[str]:
    """Words, and numbers with their sign and decimals: neither -4 nor 4.5 gives the answer 4."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = re.sub(r"(?<=\d)(,(?=\d{3}(?!\d))|\.0+(?!\d))", "", text)  # 1,000.0 is 1000
    return re.findall(r"(?:(?<!\w)-)?\d+(?:[.,/]\d+)*|[^\W\d_]+", text)
