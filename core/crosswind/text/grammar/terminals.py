"""Divides a grammar between llguidance's lexer and its parser, so that every text of the grammar is accepted.

The lexer is fast, so it should match as much as possible. But it is greedy and never backtracks: if one reading of the
text continues a terminal with the next character, the lexer drops every reading that ends a terminal there. So this
module follows all readings at once, and moves an expression to the parser wherever two of them could disagree.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from crosswind.text.grammar.expressions import (
    Alternation,
    Character,
    CharSet,
    Concatenation,
    Expression,
    Repetition,
    children,
)

MAX_STEPS = 200_000  # about half a second
LONG_REPETITION = 32

Joint = tuple[int, Expression]
"""The concatenation or repetition that joins one character to the next, after its depth in the grammar."""


def parser_nodes(start: Expression) -> tuple[set[Expression], bool]:
    """The nodes that must be rules. Every other node can be a terminal, or a part of one.

    Also whether the search was complete. If it ran out of steps, the rest of the grammar keeps greedy terminals.
    """
    parents = _parents(start)
    in_parser = _recursive_nodes(parents)

    def move_to_parser(nodes: Iterable[Expression]) -> None:
        pending = list(nodes)
        while pending:
            if (node := pending.pop()) not in in_parser:
                in_parser.add(node)
                pending += parents[node]

    greedy = {node for node in parents if node not in in_parser and _is_long_and_ambiguous(node)}
    move_to_parser(greedy)
    if not in_parser:
        return in_parser, True
    automaton = _Automaton(start, in_parser)
    groups = {group - greedy for group in automaton.simultaneous_joints()}
    while conflicts := [group for group in groups if not group.isdisjoint(in_parser)]:
        groups.difference_update(conflicts)
        move_to_parser(itertools.chain(*conflicts))
    return in_parser, automaton.steps < MAX_STEPS


class _Automaton:
    """A nondeterministic automaton that accepts at least the grammar's texts.

    A repetition may repeat any number of times, and a node of `shared` may return to any place that refers to it.
    """

    def __init__(self, start: Expression, shared: set[Expression]) -> None:
        self._moves: dict[int, list[tuple[CharSet, int]]] = defaultdict(list)
        self._empty_moves: dict[int, list[tuple[Joint | None, int]]] = defaultdict(list)
        self.steps = 0
        states = itertools.count(2)
        entries: dict[Expression, tuple[int, int]] = {}
        pending = [(start, 0, 1, 0)]
        while pending and self._spend(1):
            node, before, after, depth = pending.pop()
            if node in shared:
                is_new, depth = node not in entries, 0
                first, last = entries.setdefault(node, (next(states), next(states)))
                self._empty_moves[before].append((None, first))
                self._empty_moves[last].append((None, after))
                before, after = first, last
                if not is_new:
                    continue
            pending += [(*part, depth + 1) for part in self._connect(node, before, after, depth, states)]

    def simultaneous_joints(self) -> Iterator[frozenset[Expression]]:
        """Each set of joints that different readings of one text may cross with the same character."""
        pending = [frozenset([0])]
        seen = set(pending)
        while pending and self._spend(1):
            states = pending.pop()
            for moves in self._moves_by_character(states):
                if 0 not in states:  # the first character joins nothing
                    yield frozenset(joint[1] for joint, _ in moves if joint)
                if (targets := frozenset(target for _, target in moves)) not in seen:
                    seen.add(targets)
                    pending.append(targets)

    def _connect(
        self, node: Expression, before: int, after: int, depth: int, states: Iterator[int]
    ) -> Iterator[tuple[Expression, int, int]]:
        """Add the node's own moves, and yield each child with the two states that it must connect."""
        if isinstance(node, Character):
            self._moves[before].append((node.members, after))
        elif isinstance(node, Alternation):
            yield from ((child, before, after) for child in node.children)
        elif isinstance(node, Concatenation):
            for index, child in enumerate(node.children):
                first, last = next(states), next(states)
                self._empty_moves[before].append(((depth, node) if index else None, first))
                yield child, first, last
                before = last
            self._empty_moves[before].append((None, after))
        else:
            first, last = next(states), next(states)
            self._empty_moves[before] += [(None, first)] if node.minimum else [(None, first), (None, after)]
            self._empty_moves[last] += [(None, after)] if node.maximum == 1 else [(None, after), ((depth, node), first)]
            yield node.child, first, last

    def _moves_by_character(self, states: frozenset[int]) -> list[list[tuple[Joint | None, int]]]:
        """The moves from `states`, in one list for each set of characters that make the same moves."""
        by_members = defaultdict(list)
        pending: list[tuple[Joint | None, int]] = [(None, state) for state in states]
        seen = set(pending)
        while pending and self._spend(1):
            joint, state = pending.pop()
            for members, target in self._moves[state]:
                by_members[members].append((joint, target))
            for crossed, target in self._empty_moves[state]:
                outermost = crossed if joint is None or (crossed and crossed[0] < joint[0]) else joint
                if (outermost, target) not in seen:
                    seen.add((outermost, target))
                    pending.append((outermost, target))

        blocks: list[tuple[CharSet, list[tuple[Joint | None, int]]]] = [(-1, [])]
        for members, moves in by_members.items():
            if self._spend(len(blocks)):
                inside = [(block & members, others + moves) for block, others in blocks if block & members]
                blocks = inside + [(block & ~members, others) for block, others in blocks if block & ~members]
        return [moves for _, moves in blocks if moves]

    def _spend(self, steps: int) -> bool:
        self.steps += steps
        return self.steps < MAX_STEPS


def _parents(start: Expression) -> dict[Expression, list[Expression]]:
    parents: dict[Expression, list[Expression]] = {start: []}
    pending = [start]
    while pending:
        for child in children(node := pending.pop()):
            if child not in parents:
                pending.append(child)
            parents.setdefault(child, []).append(node)
    return parents


def _recursive_nodes(parents: dict[Expression, list[Expression]]) -> set[Expression]:
    """The nodes from which a cycle can be reached: those that are left when leaves are removed again and again."""
    num_children = {node: len(children(node)) for node in parents}
    leaves = [node for node, count in num_children.items() if not count]
    while leaves:
        for parent in parents[leaves.pop()]:
            num_children[parent] -= 1
            if not num_children[parent]:
                leaves.append(parent)
    return {node for node, count in num_children.items() if count}


def _is_long_and_ambiguous(node: Expression) -> bool:
    """Such as `(word " "?){1,200}`. Tracking every count would exceed llguidance's limits, so it stays greedy."""
    if not (isinstance(node, Repetition) and (node.maximum or 0) > LONG_REPETITION):
        return False
    return any(node in group and len(group) > 1 for group in _Automaton(node, set()).simultaneous_joints())
