"""Reads lists, pipelines and compound commands."""

from __future__ import annotations

import re

from trainguard.model.settings import Origin
from trainguard.shell.limits import Budget
from trainguard.shell.syntax import nodes
from trainguard.shell.syntax.nodes import Block, Chain, Node, ParseError, Parts, Pipeline, plain
from trainguard.shell.syntax.simple_parser import SimpleParser

_END = r"(?=[ \t\n;&|()<>]|\\\n|\Z)"
_OPENER = re.compile(rf"(?:if|while|until|for|select|case|function|\{{|\[\[){_END}|\(")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;&?|;&|\Z")
_PREFIX = re.compile(r"(!|time(?: -p)?)[ \t]+")
_FUNCTION = re.compile(r"([\w.:-]+)[ \t]*\([ \t]*\)")
_BINARY_TEST = re.compile(r"(?:==?|!=|=~|-(?:eq|ne|lt|le|gt|ge|nt|ot|ef))(?=\s)|[<>]")
_CONSTANT = r"(?:true|false|:|\[+ (?:1|true) \]+|\(\( ?1 ?\)\))[ \t]*[;\n]"
_REGEX = r"""(?:[^ \t\n&;()\\'"$`]|\((?:[^()\n$]|\([^()\n]*\))*\)|\(|(?<![ \t])\))+"""


def parse(text: str, budget: Budget) -> tuple[Block, ParseError | None]:
    """Bash runs the commands before a syntax error, so they are returned along with it."""
    parser, body = Parser(text, budget), Block([])
    try:
        parser.fill(body)
        if parser.position < len(text):
            parser.unexpected()
    except ParseError as error:
        return body, error
    return body, None


class Parser(SimpleParser):
    def commands_until(self, closer: str) -> Node:
        return self._block(closer)[0]

    def fill(self, block: Block) -> None:
        self.skip_lines()
        while not _CLOSER.match(self.text, self.position):
            node = self._chain()
            if self.take("&"):
                node = nodes.Subshell(node, background=True)
            elif not _CLOSER.match(self.text, self.position) and not self.take(";"):
                self._expect_line_end()
            block.body.append(node)
            self.skip_lines()

    def _expect_line_end(self) -> None:
        if self.text[self.position] != "\n":
            self.unexpected()

    def _block(self, *closers: str) -> tuple[Block, str]:
        start, block = self.position, Block([])
        self.descend()
        self.fill(block)
        self.depth -= 1
        found = _CLOSER.match(self.text, self.position)
        assert found
        if found[0] not in closers:
            if not found[0]:
                self.fail(f"this is never closed by {closers[-1]!r}", start)
            self.unexpected()
        self.position = found.end()
        return block, found[0]

    def _chain(self) -> Node:
        first, links = self._pipeline(), []
        while (both := self.take("&&")) or self.take("||"):
            self.skip_lines()
            links.append((both, self._pipeline()))
        return Chain(first, links) if links else first

    def _pipeline(self) -> Node:
        negated = False
        while found := self.scan(_PREFIX):
            negated ^= found[1] == "!"
            self.skip_blanks()
        stages = [self._command()]
        while not self.text.startswith("||", self.position) and self.take("|"):
            self.take("&")
            self.skip_lines()
            stages.append(self._command())
        return Pipeline(stages, negated) if negated or len(stages) > 1 else stages[0]

    def _command(self) -> Node:
        if found := self.scan(_FUNCTION):
            return self._function(found[1])
        if not _OPENER.match(self.text, self.position):
            return self.simple()
        node, redirects = self._compound(self.origin()), []
        self.skip_blanks()
        while redirect := self.redirect():
            redirects.append(redirect)
            self.skip_blanks()
        return nodes.Redirected(node, redirects) if redirects else node

    def _compound(self, origin: Origin) -> Node:
        if (expression := self.double_parentheses()) is not None:
            return nodes.Arithmetic(self.document(expression), False, origin)
        found = self.scan(_OPENER)
        assert found
        self.skip_blanks()
        match found[0]:
            case "(":
                return nodes.Subshell(self._block(")")[0])
            case "{":
                return self._block("}")[0]
            case "if":
                return self._if(origin)
            case "while" | "until":
                endless = bool(re.compile(_CONSTANT).match(self.text, self.position))
                condition = Pipeline([self._block("do")[0]], found[0] == "until")
                return nodes.While(condition, self._block("done")[0], None, origin, endless)
            case "case":
                return self._case(origin)
            case "[[":
                return self._tests("]]")
            case "function":
                named = self.scan(_FUNCTION)
                return self._function(named[1] if named else self._name())
        return self._for(origin, chosen=found[0] == "select")

    def _name(self) -> str:
        name = plain(self.word())
        if not name:
            self.fail("a name is missing")
        return name

    def _function(self, name: str) -> Node:
        self.skip_lines()
        self.descend()
        body = self._command()
        self.depth -= 1
        return nodes.Function(name, body)

    def _if(self, origin: Origin) -> Node:
        branches, closer = [], "elif"
        while closer == "elif":
            condition: Node = self._block("then")[0]
            body, closer = self._block("elif", "else", "fi")
            branches.append((condition, body))
        otherwise = self._block("fi")[0] if closer == "else" else Block([])
        return nodes.If(list(branches), otherwise, origin)

    def _for(self, origin: Origin, chosen: bool) -> Node:
        if (header := self.double_parentheses()) is not None:
            if header.count(";") != 2:
                self.fail("for ((...)) needs three expressions")
            first, condition, step = (
                nodes.Arithmetic(self.document(each.strip() or "1"), False, origin)
                for each in header.split(";")
            )
            return Block([first, nodes.While(condition, self._loop_body(), step, origin)])
        name = self._name()
        self.skip_lines()
        words: list[Parts] = [[nodes.Parameter("@", True, origin)]]
        if self.take("in"):
            words = []
            self.skip_blanks()
            while word := self.word():
                words.append(word)
                self.skip_blanks()
        if chosen:
            words = [[nodes.Parameter("REPLY", True, origin)]]
        return nodes.For(name, words, self._loop_body(), origin)

    def _loop_body(self) -> Node:
        self.skip_blanks()
        self.take(";")
        self.skip_lines()
        if self.take("{"):
            return self._block("}")[0]
        if not self.take("do"):
            self.unexpected()
        return self._block("done")[0]

    def _case(self, origin: Origin) -> Node:
        node = nodes.Case(self.word(), [], origin)
        self.skip_lines()
        if not self.take("in"):
            self.unexpected()
        closer = ""
        while closer != "esac":
            self.skip_lines()
            if self.take("esac"):
                break
            self.take("(")
            patterns: list[Parts] = []
            while not patterns or self.take("|"):
                self.skip_blanks()
                patterns.append(self.word())
                self.skip_blanks()
            if not self.take(")"):
                self.unexpected()
            body, closer = self._block(";;", ";&", ";;&", "esac")
            node.arms.append((patterns, body, closer))
        return node

    def _tests(self, closer: str) -> Node:
        """Unlike between commands, `&&` binds more tightly than `||` here."""
        self.descend()
        groups = [Chain(self._test(), [])]
        while not self.take(closer):
            if self.take("&&"):
                groups[-1].links.append((True, self._test()))
            elif self.take("||"):
                groups.append(Chain(self._test(), []))
            else:
                self.unexpected()
        self.depth -= 1
        return Chain(groups[0], [(False, group) for group in groups[1:]])

    def _test(self) -> Node:
        self.skip_lines()
        negated = False
        while self.scan(re.compile(r"!(?=[\s(])")):
            negated = not negated
            self.skip_lines()
        node = self._tests(")") if self.take("(") else self._comparison()
        self.skip_lines()
        return Pipeline([node], True) if negated else node

    def _comparison(self) -> Node:
        left = self.word()
        if not left or plain(left) == "]]":
            self.fail("a test is missing in [[ ]]")
        self.skip_blanks()
        if found := self.scan(_BINARY_TEST):
            self.skip_blanks()
            right = self.parts(re.compile(_REGEX)) if found[0] == "=~" else self.word()
            return nodes.Test(found[0], [left, right])
        operator = plain(left) or ""
        if len(operator) == 2 and operator[0] == "-":
            return nodes.Test(operator, [self.word()])
        return nodes.Test("-n", [left])
