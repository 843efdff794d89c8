"""Servers: the `GenServer` class, its message loop, and the refs that address one."""
