import trio

from .crawl import main

if __name__ == "__main__":
    trio.run(main)
