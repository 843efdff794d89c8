"""Calls, casts, links, monitors and flow control between runtimes, over any ordered transport.

A transport owns one `Identities`, which is independent of `Runtime.cluster`, so several transports
can share a runtime. It supplies a `ValueCodec`, and for each connected runtime it:

1. creates an `Outbox`, a `Peer` and a `Dispatcher`;
2. on the outbox's `on_data` callback, calls `Outbox.finish_batch`, writes `Outbox.batches` in
   order, and calls `Peer.on_batch_written` after each;
3. passes each received batch through `decode_batch` to `Dispatcher.dispatch_batch`;
4. calls `Identities.sweep` periodically, and `Dispatcher.close` when the connection ends.

`Identities.get_remote_pid` and `RemoteEndpoint` address a process on a peer. A pid that came from
one transport and is sent through another is proxied by this runtime.
"""
