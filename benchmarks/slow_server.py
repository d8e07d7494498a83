"""python -m benchmarks.slow_server FOLDER SECONDS: serves a folder on loopback, late. Prints its address."""

import asyncio
import sys

from aiohttp import web


async def serve(folder: str, latency: float) -> None:
    async def wait(*_: object) -> None:
        await asyncio.sleep(latency)

    app = web.Application()
    app.router.add_static("/", folder)
    app.on_response_prepare.append(wait)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until whoever started it is done, or gone


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], float(sys.argv[2])))
