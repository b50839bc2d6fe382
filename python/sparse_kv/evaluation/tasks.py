"""Generated, seeded tasks in the manner of RULER, all planted in one document so that one prefill serves them."""

import bisect
import itertools
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from sparse_kv.documents.prompt import DocumentPrompt

SHORTEST = 900
# By default a document has one more case for so many of its tokens past the first, up to the most.
TOKENS_PER_CASE, FIRST_TOKENS, MAX_CASES = 200, 8000, 3000
STRING_SHARE = 0.25  # of those cases
QUOTED = 4  # tokens in a short turn's question, and in its answer

NEEDLES = (
    "The serial number of the telescope",
    "The population of the island",
    "The winning lottery ticket",
    "The password of the garden gate",
    "The postal code of the lighthouse",
    "The price of the old violin",
    "The phone extension of the bakery",
    "The altitude of the weather balloon",
)
WORDS = (  # noqa: SIM905
    "walrus copper violet harbor maple falcon granite lantern meadow saddle otter cobalt tulip canyon cedar heron "
    "marble compass prairie anvil badger silver orchid glacier willow raven basalt kettle tundra hammer beaver bronze "
    "daisy lagoon birch pelican quartz candle jungle chisel camel nickel lotus desert spruce parrot amber basket "
    "forest ladder donkey carbon poppy valley bamboo sparrow pepper mirror island shovel turtle velvet clover volcano"
).split()


@dataclass
class Question:
    """A question, whose answer alternates between text that is given and a case that must be predicted whole."""

    task: str
    text: str
    answer: list[tuple[str, str]]  # lead, case
    fact: str = ""  # the sentence that holds the answer, if one does
    needs_leads: bool = False  # it does not say what it asks for, so a free answer cannot be scored


@dataclass
class Turn:
    """The tokens of a question and of its answer, in a conversation that comes before the scored questions."""

    prompt: list[int]
    answer: list[int]


@dataclass
class Haystack:
    """Prose with planted facts, and the questions on those facts."""

    ids: list[int]
    questions: list[Question]
    depths: dict[str, float]  # of each fact, from 0 to 1
    continuation: list[int]  # the text that follows in the source


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**5, 10**6))


def _string(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128)))


def lookups(task: str, noun: str, values: dict[str, str], asked: list[str], apart: bool = False) -> Question:
    """Asks for the values of some keys: in one sentence, or `apart`, in one for each."""
    leads = [f"{' ' * bool(i)}The {noun} for {key} is" for i, key in enumerate(asked)]
    answer = [
        (("." if i else "") + lead, f" {values[key]}") for i, (lead, key) in enumerate(zip(leads, asked, strict=True))
    ]
    text = " ".join(f"What is the {noun} for {keys}?" for keys in (asked if apart else [", ".join(asked)]))
    return Question(task, text, answer, f"The {noun} for {asked[0]} is {values[asked[0]]}.")


def _material(rng: random.Random, scale: float) -> Iterator[tuple[list[str], list[Question]]]:
    """Yields each task's sentences, which must stay in order, and its questions."""
    for subject in NEEDLES:
        fact = f"{subject} is {(value := _number(rng))}."
        yield [fact], [Question("needle", f"What is {subject.lower()}?", [(f"{subject} is", f" {value}")], fact)]

    codes = {word: _number(rng) for word in rng.sample(WORDS, max(10, round(24 * scale)))}
    keys = list(codes)
    questions = [lookups("many keys", "secret code", codes, [key]) for key in rng.sample(keys, 10)]
    questions += [lookups("many facts", "secret code", codes, rng.sample(keys, 5)) for _ in range(2)]
    yield [f"The secret code for {key} is {value}." for key, value in codes.items()], questions

    strings = {word: _string(rng) for word in rng.sample(WORDS, max(4, round(16 * scale)))}
    questions = [lookups("long strings", "access token", strings, [key]) for key in rng.sample(list(strings), 4)]
    yield [f"The access token for {key} is {value}." for key, value in strings.items()], questions

    for _ in range(2):
        value, names = _number(rng), ["".join(rng.choices("BCDFGHJKLMNPQRSTVWXZ", k=5)) for _ in range(3)]
        chain = [
            f"VAR {name} = {source}."
            for name, source in zip(names, [value, *(f"VAR {x}" for x in names)], strict=False)
        ]
        answer = [
            (f"The value {value} is assigned to VAR", f" {names[0]}"),
            *((", and then to VAR", f" {x}") for x in names[1:]),
        ]
        yield chain, [Question("variables", f"Which variables are assigned the value {value}?", answer)]

    words, unit = rng.sample(WORDS, 15), max(2, round(8 * scale))
    bag = [
        word
        for word, count in zip(words, [6 * unit, 4 * unit, 3 * unit, *[unit // 2] * 12], strict=True)
        for _ in range(count)
    ]
    rng.shuffle(bag)
    lists = [f"Word list: {', '.join(bag[i : i + 24])}." for i in range(0, len(bag), 24)]
    answer = [
        ("The three most frequent words in the word lists are:", f" {words[0]}"),
        *((",", f" {x}") for x in words[1:3]),
    ]
    yield lists, [Question("frequent words", "Which three words are the most frequent in the word lists?", answer)]


def default_cases(length: int) -> int:
    return min(MAX_CASES, max(0, length - FIRST_TOKENS) // TOKENS_PER_CASE)


def _similar_keys(rng: random.Random, cases: int) -> Iterator[tuple[list[str], list[Question]]]:
    """Yields look-ups of numbers and of long strings, one for each key. Keys are pairs of the same few words."""
    keys = [" ".join(pair) for pair in rng.sample(list(itertools.permutations(WORDS, 2)), cases)]
    strings = round(STRING_SHARE * cases)
    for task, noun, together, values in (
        ("similar keys", "locker number", 3, {key: _number(rng) for key in keys[strings:]}),
        ("similar strings", "session key", 2, {key: _string(rng) for key in keys[:strings]}),
    ):
        asked = rng.sample(list(values), len(values))
        groups = (asked[i : i + together] for i in range(0, len(asked), together))
        questions = [lookups(task, noun, values, group, apart=True) for group in groups]
        yield [f"The {noun} for {key} is {value}." for key, value in values.items()], questions


def _topic_shifts(rng: random.Random, questions: list[Question]) -> Question:
    """Makes a long answer that moves from one planted fact to another, none of which its question names.

    Only the answer so far says what is needed next, so a selection that is made once a turn misses it.
    """
    kinds = (rng.sample([x for x in questions if x.task == task], 3) for task in ("needle", "many keys"))
    facts = [question.answer[0] for pair in zip(*kinds, strict=True) for question in pair]
    answer = [((". Now for another matter. " if i else "") + lead, case) for i, (lead, case) in enumerate(facts)]
    return Question("topic shifts", "Repeat a few statements of the document, word for word.", answer, needs_leads=True)


def plant(chat: DocumentPrompt, prose: list[int], facts: dict[str, float], length: int) -> tuple[list[int], int]:
    """Returns `length` tokens of prose with each fact on its own line near its depth, and the prose tokens used."""
    lines = [(depth, chat.encode(f"\n{fact}\n")) for fact, depth in sorted(facts.items(), key=lambda item: item[1])]
    room = length - len(chat.before) - sum(len(ids) for _, ids in lines)
    if room < 0:
        raise ValueError(f"length is {length}, and the planted facts alone take {length - room} tokens; lower --cases")
    prose = list(itertools.islice(itertools.cycle(prose), room))
    ends = [i + 1 for i, token in enumerate(prose) if chat.tokenizer.decode([token]).rstrip().endswith(".")] or [room]
    ids, done = list(chat.before), 0
    for depth, line in lines:
        place = ends[min(bisect.bisect_left(ends, depth * room), len(ends) - 1)]
        ids += prose[done:place] + line
        done = place
    return ids + prose[done:], room


def make_haystack(
    chat: DocumentPrompt, prose: list[int], length: int, continuation: int, seed: int, cases: int = 0
) -> Haystack:
    """Plants every task in prose, with so many more `cases` of look-ups among similar keys."""
    rng = random.Random(f"{seed} {length}")
    depths: dict[str, float] = {}
    questions: list[Question] = []
    similar = _similar_keys(random.Random(f"keys {seed} {length}"), cases)
    for sentences, asked in itertools.chain(_material(rng, min(2.5, length / 7000)), similar):
        depths |= zip(sentences, sorted(rng.random() for _ in sentences), strict=True)
        questions += asked
    needles = [question.fact for question in questions if question.task == "needle"]
    rng.shuffle(needles)
    depths |= {fact: (i + 0.5) / len(needles) for i, fact in enumerate(needles)}  # one for each row of the grid
    questions.append(_topic_shifts(rng, questions))
    start = seed * length % len(prose)
    prose = prose[start:] + prose[:start]
    ids, used = plant(chat, prose, depths, length)
    return Haystack(ids, questions, depths, list(itertools.islice(itertools.cycle(prose), used, used + continuation)))


def make_turns(chat: DocumentPrompt, document: Haystack, count: int, seed: int) -> list[Turn]:
    """Makes a conversation of short turns, each of which asks how the document goes on after a few of its tokens."""
    rng, turns = random.Random(f"turns {seed}"), list[Turn]()
    for _ in range(count):
        at = rng.randrange(len(chat.before) + QUOTED, len(document.ids) - QUOTED)
        text = f'What follows "{chat.tokenizer.decode(document.ids[at - QUOTED : at]).strip()}"?'
        turns.append(Turn(chat.follow_up(text) if turns else chat.question(text), document.ids[at : at + QUOTED]))
    return turns
