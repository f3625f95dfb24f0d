"""The guards for what a compiler may rightly change, and a program relies on all the same."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlcompopt.measure.guards.code import Code
from mlcompopt.measure.guards.facts import BinaryFacts
from mlcompopt.measure.guards.pairing import Breach, Host, Pairing, symbols, title
from mlcompopt.toolchains.binary import branches, semantics
from mlcompopt.toolchains.binary.branches import POINTER
from mlcompopt.toolchains.binary.listing import Instruction

_FILLS = re.compile(
    r"(__aeabi_|__)?(mem(set|clr)[48]?(_chk|_s|_explicit)?|(explicit_)?bzero)(@plt)?"
)
_WIPING_NAME = re.compile(r"(?i)zeroi[sz]e|memzero|bzero|wipe|burn|scrub|cleanse")
_STARTING_NAME = re.compile(r"(?i)(?<!de)(?<!un)init|uninitialized_|_new|create|^_ZN.*C[12][EI]")
_BOOKKEEPING = re.compile(r"_ZN?K?St(?!.*fill)")
"""The C++ library, whose zeros are null pointers and counts unless it is asked to fill."""
_OWN_FRAME = re.compile(r"[\[(]([re]?sp|x29)\b")
_LEAST_WIPE, _LEAST_WIPE_IN_CXX, _FILL_BYTES, _THIN = 16, 32, 32, 24
_MATHS = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|sincos|exp(2|10|m1)?|log(2|10|1p)?|pow|cbrt|hypot|erfc?|[lt]gamma)"
    r"[fl]?(@plt)?"
)
_SOFT_FLOAT = re.compile(r"__aeabi_[fd](add|r?sub|mul|div)|__(add|sub|mul|div)[sdt]f3")


class Effects:
    """Compares each function that has taken in code or given some up, or that has changed."""

    def __init__(self, pair: Pairing, old: Code, new: Code) -> None:
        self._pair, self._old, self._new = pair, old, new
        own = (n for n, keys in enumerate(pair.old.keys) if any(key in old.holders for key in keys))
        hosts = dict.fromkeys(host for node in own for host in pair.hosts_of(node))
        self._hosts = [host for host in hosts if self._may_differ(host)]
        self._is_wiper = functools.cache(self._wipes)

    def wipes(self) -> Iterator[Breach]:
        """Stores to an object that is about to die are dropped once they are inlined beside it."""
        old, new = self._pair.old, self._pair.new
        for host in self._hosts:
            for callee in filter(self._is_wiper, self._taken_in(host)):
                before = self._wiped(old, self._old, host.old)
                after = self._wiped(new, self._new, [*host.new, *self._pair.new_callees(host)])
                if after < before or not old.isa:
                    what = (
                        "memory that it wipes"
                        if old.isa
                        else "what can't be judged on this machine"
                    )
                    yield Breach(
                        f"it inlines {title(old, callee)} into {title(new, host.new[0])}, and may "
                        f"lose {what}",
                        symbols(old, callee),
                    )

    def copies(self, reasons: Mapping[str, str]) -> Iterator[Breach]:
        """Inlined, one of these functions would run as another's code, while its own is intact."""
        old, new = self._pair.old, self._pair.new
        for host in self._hosts if reasons else ():
            for callee in self._taken_in(host):
                for key in sorted(old.keys[callee] & reasons.keys()):
                    what = f"{title(old, callee)}, which {reasons[key]},"
                    message = f"it inlines {what} into {title(new, host.new[0])}"
                    yield Breach(message, symbols(old, callee))

    def roundings(self, is_loose: bool) -> Iterator[Breach]:
        """A product is rounded unless it is fused with a sum, and a constant's sine is exact."""
        pair = self._pair
        is_loose |= pair.old.isa == "x86"  # Its registers hold more bits than memory does.
        for host in self._hosts:
            taken, called = self._old_closure(host), [*host.new, *pair.new_callees(host)]
            before, after = _tally(pair.old, self._old, taken), _tally(pair.new, self._new, called)
            own = _tally(pair.old, self._old, host.old)
            is_fused = before["fused"] or after["fused"]
            is_mixed = before["product"] or after["product"] or after["fused"] < own["fused"]
            is_delicate = (is_loose and (before or after)) or (is_fused and is_mixed)
            is_folded = any(not after[name] for name in own if _MATHS.fullmatch(name))
            if is_folded or (is_delicate and not self._is_same(host)):
                message = (
                    "it may round floating-point results otherwise in "
                    f"{title(pair.new, host.new[0])}"
                )
                yield Breach(message, symbols(pair.old, *taken) | symbols(pair.new, *called))

    def tail_calls(self) -> Iterator[Breach]:
        """A chain of jumps through pointers takes no stack, however long it runs."""
        old, new = self._pair.old, self._pair.new
        before, after = _Tails(old, self._old), _Tails(new, self._new)
        for host in (each for each in self._hosts if before.leaving.intersection(each.old)):
            uses = self._pair.old_uses(host)
            held = sum(map(before.holds, host.old))
            held += sum(uses[callee] * before.holds(callee) for callee in self._taken_in(host))
            has_fewer = sum(map(after.exits, host.new)) < sum(map(before.exits, host.old))
            if has_fewer and (sum(map(after.holds, host.new)) > held or not old.isa):
                message = (
                    "it turns a tail call through a pointer into a call in "
                    f"{title(new, host.new[0])}"
                )
                callees = self._pair.new_callees(host)
                yield Breach(message, symbols(new, *host.new, *callees))

    def _may_differ(self, host: Host) -> bool:
        keys = {key for node in host.old for key in self._pair.old.keys[node]}
        return any(self._old.holders.get(key) != self._new.holders.get(key) for key in keys)

    def _is_same(self, host: Host) -> bool:
        keys = {key for node in host.old for key in self._pair.old.keys[node]}
        return all(self._old.listings(key) == self._new.listings(key) for key in keys)

    def _taken_in(self, host: Host) -> list[int]:
        """The build's own functions that it used more often than it does now."""
        pair = self._pair
        uses = Counter[str]()
        for node in (*host.new, *pair.new_callees(host)):
            for target, count in pair.new.nodes[node].uses.items():
                uses.update(dict.fromkeys(pair.new.keys[target], count))
        return [
            callee
            for callee, count in pair.old_uses(host).items()
            if any(key in self._old.holders for key in pair.old.keys[callee])
            and callee not in host.old
            and max(uses[key] for key in pair.old.keys[callee]) < count
            and self._is_meant(host, callee)
        ]

    def _is_meant(self, host: Host, callee: int) -> bool:
        """Code near address 0 has numbers that look like addresses. Those have no relocation."""
        old = self._pair.old
        gone = (node for node in self._pair.old_uses(host) if not self._pair.survives(node))
        users = [node for node in (*host.old, *gone) if callee in old.nodes[node].uses]
        if not old.isa or any(callee in old.nodes[n].calls | old.nodes[n].jumps for n in users):
            return True
        named = {name for each in _instructions(old, self._old, users) for name in each.targets}
        return not named.isdisjoint(old.keys[callee]) or any(n.startswith(".text") for n in named)

    def _old_closure(self, host: Host) -> list[int]:
        return [*host.old, *self._taken_in(host)]

    def _wipes(self, node: int, depth: int = 2) -> bool:
        facts = self._pair.old
        if not facts.isa:
            return True
        names, own = " ".join(facts.keys[node]), _instructions(facts, self._old, [node])
        # Had a store to its own frame been a wipe, the compiler would have dropped it already.
        outward = [each for each in own if not _OWN_FRAME.search(each.operands)]
        amount = semantics.zeroed_bytes(outward) + _FILL_BYTES * _fills(facts, node)
        if amount and _WIPING_NAME.search(names):
            return True
        least = _LEAST_WIPE_IN_CXX if names.startswith("_Z") else _LEAST_WIPE
        if _STARTING_NAME.search(names):
            return False
        if amount >= least and not all(map(_BOOKKEEPING.match, facts.keys[node])):
            return True
        callees = facts.nodes[node].uses.keys() - {node} if depth and 0 < len(own) <= _THIN else ()
        return any(self._wipes(callee, depth - 1) for callee in callees)

    def _wiped(self, facts: BinaryFacts, code: Code, nodes: Iterable[int], depth: int = 3) -> int:
        """A measure of the stores of zero that these make, with those of the wipers that they
        call.
        """
        total, old = 0, self._pair.old
        for node in nodes:
            total += semantics.zeroed_bytes(_instructions(facts, code, [node]))
            total += _FILL_BYTES * _fills(facts, node)
            for target, count in facts.nodes[node].uses.items() if depth else ():
                twins = (twin for key in facts.keys[target] for twin in old.by_name.get(key, ()))
                if target != node and any(map(self._is_wiper, twins)):
                    total += count * self._wiped(facts, code, [target], depth - 1)
        return total


def _instructions(facts: BinaryFacts, code: Code, nodes: Iterable[int]) -> list[Instruction]:
    """A node into which the link has folded several functions has the code of just one."""
    names = set()
    for node in nodes:
        own = sorted(key for key in facts.keys[node] if key in code.holders)
        if own:  # Statics of several files can share a name, which then stands for them all.
            names.add(min(own, key=lambda key: len(facts.by_name[key])))
    return [each for name in sorted(names) for each in code.instructions(name)]


def _fills(facts: BinaryFacts, node: int) -> int:
    uses = facts.nodes[node].uses.items()
    return sum(count for target, count in uses if any(map(_FILLS.fullmatch, facts.keys[target])))


def _tally(facts: BinaryFacts, code: Code, nodes: Sequence[int]) -> Counter[str]:
    """Their floating-point operations by sort, and their calls of mathematical functions by
    name.
    """
    found = semantics.float_operations(_instructions(facts, code, nodes))
    for node in nodes:
        for name in (key for target in facts.nodes[node].uses for key in facts.keys[target]):
            if _MATHS.fullmatch(name) or _SOFT_FLOAT.fullmatch(name):
                found[name] += 1
    return found


class _Tails:
    """A build's tail calls through pointers."""

    def __init__(self, facts: BinaryFacts, code: Code) -> None:
        self._facts, self._own = facts, Counter[int]()
        for number, node in enumerate(facts.nodes):
            if facts.machine == branches.AVR:
                self._own[number] = branches.avr_tail_calls(node.code)
            elif POINTER in node.jumps:
                own = (each for key in facts.keys[number] for each in code.listings(key))
                self._own[number] = sum(map(semantics.tail_jumps, own))
        pending = [*+self._own]
        self.leaving = {*pending}
        """The nodes that can make one, by themselves or by way of other jumps."""
        for target in pending:
            fresh = {user for user in facts.users[target] if target in facts.nodes[user].jumps}
            pending += fresh - self.leaving
            self.leaving |= fresh

    def exits(self, number: int) -> int:
        return self._own[number] + len(self._facts.nodes[number].jumps & self.leaving - {number})

    def holds(self, number: int) -> int:
        """At how many places it holds its frame while code runs that a pointer leads to."""
        node = self._facts.nodes[number]
        return node.pointer_calls + sum(node.uses[target] for target in node.calls & self.leaving)
