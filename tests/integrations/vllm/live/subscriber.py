"""Prints an endpoint, and then the KV events that are published to it, as JSON. It runs beside vLLM."""

import msgspec
import zmq

socket = zmq.Context().socket(zmq.SUB)
socket.subscribe(b"")
print(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
while True:
    for event in msgspec.msgpack.decode(socket.recv_multipart()[-1])[1]:
        print(msgspec.json.encode(event).decode(), flush=True)
