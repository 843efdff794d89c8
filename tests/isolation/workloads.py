"""What the benchmark's children run. It imports no more than a user's module would."""

import os

import trio_otp as otp

_total = 0


def increment(amount):
    global _total
    _total += amount
    return _total


def add_squares(count):
    return sum(number * number for number in range(count))


class Counter(otp.GenServer):
    def __init__(self):
        self.value = 0

    @otp.handler
    def increment(self, amount):
        self.value += amount
        return self.value

    @otp.handler
    def add_squares(self, count):
        return add_squares(count)

    @otp.handler
    def spin(self):
        while True:
            pass

    @otp.handler
    def get_os_pid(self):
        return os.getpid()
