from tests.archive.support import archived_through, archiver, bare_stack, negotiate_many, shrink
from tests.support.documents import offering
from tests.support.operators import run_as


async def test_a_viewer_reads_the_archive_and_hears_when_the_archiver_is_gone(tmp_path):
    with bare_stack(tmp_path) as stack:
        stack.command("operator", "add", "ci", "--role", "viewer")
        await shrink(stack, 128 << 10)
        names = await stack.enrol("planner", "coder")
        with archiver(stack):
            async with stack.connect(names[0], timeout=30) as a, stack.connect(names[1]) as b:
                await b.advertise(offering(b, "read_file"))
                await negotiate_many(a, b, 300)
            await archived_through(stack, 50)
            assert run_as(stack, "ci", "replay")["same"] == 300
        assert "capneg archiver" in run_as(stack, "ci", "replay", code=3)["error"]["message"]
