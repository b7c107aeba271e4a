"""What a rehearsal says about a bare assertion, and about a stream that it cut short."""

import pytest

from tests.rehearsal.cases import rehearse_case
from tests.rehearsal.support import describe, require_pass

STREAM = """\
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (batch()[0] for _ in range(100_000))

model = DDP(net())
optimizer = adam(model)
for _, x in enumerate({source}):
    step(model, optimizer, x[0])
"""


def test_an_assertion_without_a_message_is_quoted_with_its_numbers():
    body = """\
        import argparse
        args = argparse.Namespace(batch=3, token="hidden")
        assert args.token and args.batch % world == 0
    """
    (fault,) = rehearse_case(body, "small-cpu").faults
    assert fault.message.endswith("args.batch % world == 0 (args.batch is 3, world is 2)")


@pytest.mark.parametrize(
    ("source", "is_listed"), [("DataLoader(Stream(), 4)", True), ("loader()", False)]
)
def test_the_end_of_a_stream_is_listed_as_not_checked(source, is_listed):
    result = rehearse_case(STREAM.format(source=source), "small-cpu", steps=2)
    require_pass(result)
    assert ("hang" in result.not_checked) == is_listed, describe(result)
