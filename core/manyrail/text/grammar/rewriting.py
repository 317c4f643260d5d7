"""Rewrites a rule so that it matches the same texts, but suits being part of a terminal.

A terminal follows alternatives that begin alike side by side. Nested, their number would grow
exponentially, so what they share is written once.
"""

from collections import defaultdict
from collections.abc import Iterable

from manyrail.text.grammar.lark_parser import (
    EMPTY,
    NOTHING,
    Choice,
    Concat,
    Node,
    Reference,
    Repeat,
)

_MAX_SHARED_ITEMS = 16  # each takes a pass over the rule


def left_factored(node: Node, num_shared: int = 0) -> Node:
    """Turns `a b | a c` into `a (b | c)`."""
    if not isinstance(node, Choice) or num_shared == _MAX_SHARED_ITEMS:
        return node
    alternatives_by_head = defaultdict(list)
    for alternative in dict.fromkeys(node.items):
        alternatives_by_head[_head_and_tail(alternative)[0]].append(alternative)
    factored = []
    for head, alternatives in alternatives_by_head.items():
        if len(alternatives) == 1 or head == EMPTY:
            factored += alternatives
        else:
            tails = _choice(_head_and_tail(alternative)[1] for alternative in alternatives)
            factored.append(_concat([head, left_factored(tails, num_shared + 1)]))
    return _choice(factored)


def with_loops(name: str, body: Node) -> Node:
    """Replaces a rule's references to itself at either end of its body, by Arden's rule.

    `a: a infix a | a suffix | prefix a | base` is `prefix* base (suffix | infix prefix* base)*`.
    """
    after_self, others = _split_off(name, body, at_start=True)
    infix, suffix = _split_off(name, after_self, at_start=False)
    prefix, base = _split_off(name, others, at_start=False)
    operand = _repeated_then(left_factored(prefix), left_factored(base))
    continuation = left_factored(_choice([suffix, _concat([left_factored(infix), operand])]))
    return _concat([operand, _any_number_of(continuation)])


def _repeated_then(repeated: Node, last: Node) -> Node:
    """Returns `repeated* last`. `(a b)* a c` is written as `a (b a)* c`."""
    head, repeated_tail = _head_and_tail(repeated)
    last_head, last_tail = _head_and_tail(last)
    shared: list[Node] = []
    while head == last_head != EMPTY and len(shared) < _MAX_SHARED_ITEMS:
        shared.append(head)
        repeated = repeated_tail
        last = last_tail
        head, repeated_tail = _head_and_tail(repeated)
        last_head, last_tail = _head_and_tail(last)
    return _concat([*shared, _any_number_of(_concat([repeated, *shared])), last])


def _head_and_tail(node: Node) -> tuple[Node, Node]:
    if isinstance(node, Concat) and node.items:
        head, tail = _head_and_tail(node.items[0])
        return head, _concat([tail, *node.items[1:]])
    return node, EMPTY


def _split_off(name: str, node: Node, at_start: bool) -> tuple[Node, Node]:
    """Returns what stands beside `name` where that is at one end of `node`, and the other cases."""
    match node:
        case Reference() if node.name == name:
            return EMPTY, NOTHING
        case Choice(items):
            pairs = [_split_off(name, item, at_start) for item in items]
            return _choice(pair[0] for pair in pairs), _choice(pair[1] for pair in pairs)
        case Repeat(item, 0, 1):
            return _split_off(name, Choice((item, EMPTY)), at_start)
        case Concat((first, *rest)) if at_start:
            beside, others = _split_off(name, first, at_start)
            return _concat([beside, *rest]), _concat([others, *rest])
        case Concat((*rest, last)):
            beside, others = _split_off(name, last, at_start)
            return _concat([*rest, beside]), _concat([*rest, others])
    return NOTHING, node


def _concat(nodes: list[Node]) -> Node:
    items = tuple(node for node in nodes if node != EMPTY)
    if NOTHING in items:
        return NOTHING
    return items[0] if len(items) == 1 else Concat(items)


def _choice(nodes: Iterable[Node]) -> Node:
    items = tuple(node for node in nodes if node != NOTHING)
    return items[0] if len(items) == 1 else Choice(items)


def _any_number_of(node: Node) -> Node:
    return EMPTY if node == NOTHING else Repeat(node, 0, None)
