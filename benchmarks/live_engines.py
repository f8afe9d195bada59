"""Serves many scripted HTTP engines from one process, and prints their URLs."""

import sys
import threading

from tests.support.http_engine import HttpEngine

if __name__ == "__main__":
    engines = [HttpEngine("vllm").start() for _ in range(int(sys.argv[1]))]
    print("engines:", *(engine.url for engine in engines), flush=True)
    threading.Event().wait()
