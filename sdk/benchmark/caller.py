"""An ordinary batch program: reads a job from standard input and prints how it went."""

import asyncio
import json
import sys
import time
from typing import Any

import anthropic


async def main(job: Any) -> None:
    retries = anthropic.DEFAULT_MAX_RETRIES if job["retries"] is None else job["retries"]
    client = anthropic.AsyncAnthropic(base_url=job["url"], api_key="sk-benchmark", max_retries=retries)
    workers = asyncio.Semaphore(job["workers"])

    async def send(request: Any, streamed: bool) -> None:
        async with workers:
            if streamed:
                async with client.messages.stream(**request) as stream:
                    await stream.until_done()
            else:
                await client.messages.create(**request)

    began = time.monotonic()
    calls = (send(request, index % 2 == 1) for index, request in enumerate(job["requests"]))
    errors = [str(error) for error in await asyncio.gather(*calls, return_exceptions=True) if error]
    print(json.dumps({"errors": errors, "seconds": time.monotonic() - began}))
    await client.close()


if __name__ == "__main__":
    print("ready", flush=True)
    asyncio.run(main(json.load(sys.stdin)))
