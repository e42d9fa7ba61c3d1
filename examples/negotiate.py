"""Negotiate a grant from the starter documents. Run these first, in the same folder:

capneg init
capneg up --dir stack --policy policy.yaml &
capneg enroll coder planner --dir stack
"""

import asyncio

import capneg


async def main() -> None:
    async with (
        capneg.connect("stack/agents/coder.creds") as coder,
        capneg.connect("stack/agents/planner.creds") as planner,
    ):
        await coder.advertise(capneg.load("descriptor.yaml"))
        grant = await planner.negotiate("coder", capneg.load("request.yaml"))

    print(grant.decision.outcome)  # agreed
    print(grant.decision.allows(tool="read_file", read="/project/app.py"))  # True
    print(grant.decision.allows(read="/project/secrets/key"))  # False


asyncio.run(main())
