"""A grammar accepts exactly the texts that can be derived from it, however its rules overlap."""

import itertools
import random

import pytest

ALPHABET, LONGEST = "abc", 4
TEXTS = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product(ALPHABET, repeat=size)]
RULES = ["start", "x", "y"]
QUANTIFIERS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3)}


def concatenate(first, second):
    return {left + right for left in first for right in second if len(left + right) <= LONGEST}


def random_expression(rng, is_lark, depth):
    """Its text, and a function from the short texts of each rule to its own."""
    kind = rng.choice(["literal", "class", "run", "rule", *["sequence", "choice", "repeat"] * depth])
    letters = "".join(rng.choices(ALPHABET, k=rng.randint(1, 3)))
    if kind == "literal":
        return f'"{letters}"', lambda _: {letters}
    if kind in ("class", "run"):
        text = f"[{letters}]" + "+" * (kind == "run")
        texts = {each for each in TEXTS if each and set(each) <= set(letters) and (kind == "run" or len(each) == 1)}
        return f"/{text}/" if is_lark else text, lambda _: texts
    if kind == "rule":
        name = rng.choice(RULES)
        return name, lambda rules: rules[name]
    (left, first), (right, second) = (random_expression(rng, is_lark, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{left} {right}", lambda rules: concatenate(first(rules), second(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: first(rules) | second(rules)
    quantifier, (low, high) = rng.choice(list(QUANTIFIERS.items()))

    def repeat(rules):
        return set().union(*[*itertools.accumulate([first(rules)] * high, concatenate, initial={""})][low:])

    return f"({left}){quantifier}", repeat


@pytest.mark.slow
@pytest.mark.parametrize("is_lark", [False, True], ids=["GBNF", "Lark"])
def test_random_grammars_accept_their_derivations_and_nothing_else(language, is_lark):
    rng = random.Random(0)
    for _ in range(120):
        bodies = {name: random_expression(rng, is_lark, 3) for name in RULES}
        derived, previous = {name: {"cc"} for name in RULES}, None
        while derived != previous:
            previous, derived = derived, {name: derived[name] | texts(derived) for name, (_, texts) in bodies.items()}
        grammar = "\n".join(f'{name}{":" if is_lark else " ::="} {text} | "cc"' for name, (text, _) in bodies.items())
        texts = language(grammar=grammar if is_lark else grammar.replace("start", "root"))
        assert set(filter(texts.__contains__, TEXTS)) == derived["start"], grammar


NOTE = 'root ::= "Note: " text " END" verdict\ntext ::= [^\\n]+\nverdict ::= " yes" | " no"'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (NOTE, "Note: calm sea END yes", "Note: calm sea END"),
        (NOTE.replace("verdict\n", "verdict root?\n"), "Note: calm END sea END yes", "Note: \n END no"),
        ("root ::= w w\nw ::= [a-z]+", "ab", "a"),
        (r'root ::= "\u00e9\x41\U0001F336" [\u00f8\]^&&-] . # ø', "éA🌶&\n", "éA🌶a\n"),
        ('root ::= a-b A-B (\n "" | a_b)\na-b ::= "1"\nA-B ::= "2"\na_b ::= "3"', "123", "11"),
        ('root ::= (word " "?){1,200}\nword ::= [a-z]+', "the quick brown fox " * 20, " "),
        ('start: TEXT " END"\nTEXT: /[^\\n]+/', "calm sea END", "calm sea"),
        ('start: "a" "bd" [start] | "abc" -> other', "abdabc", "ab"),
        ('start: WORD~2 ("0".."9")~1..2 // note\nWORD: /\\w+/', "aø1", "a1"),
        ('start: "a"i NAME+\nNAME: /[a-z]+/\n%ignore " "', "A bc d", "A 1"),
    ],
)
def test_a_grammar_accepts_one_text_and_not_the_other(language, grammar, good, bad):
    texts = language(grammar=grammar)
    assert good in texts and bad not in texts


def test_rules_that_do_not_overlap_stay_whole_terminals(language):
    grammar = r"""
        root ::= "[" (value ("," ws value)*)? "]" ws
        value ::= root | "\"" ([^"\\] | "\\" .)* "\"" ws | [0-9]+ ws | "\"key\"" ":" value
        ws ::= [ \n]*"""
    lines = language(grammar=grammar).source.split("\\n")
    assert not [line for line in lines if line.startswith("rule") and "/" in line]


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('root ::= "a', "not closed"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', "misplaced"),
        ("root ::= *", "misplaced"),
        (r'root ::= "\q"', r"\\q"),
        ("root ::= [z-a]", "z-a"),
        ('other ::= "a"', "'root' is not defined"),
    ],
)
def test_a_mistake_in_gbnf_is_named(language, grammar, reason):
    with pytest.raises(ValueError, match=f"not valid GBNF.*{reason}"):
        language(grammar=grammar)
