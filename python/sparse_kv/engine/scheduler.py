"""Which tokens go through the model in the next step."""

from sparse_kv.engine.blocks import Blocks
from sparse_kv.engine.orders import Chunk
from sparse_kv.engine.request import Request


class Scheduler:
    """Decodes go first, then the prompts that have begun, then new ones in the order that they came."""

    def __init__(self, blocks: Blocks, most_sequences: int, most_tokens: int) -> None:
        self.blocks, self._most_sequences, self._most_tokens = blocks, most_sequences, most_tokens
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}

    def schedule(self) -> list[Chunk]:
        chunks, left = [], self._most_tokens
        for request in sorted(self.running.values(), key=lambda request: request.stored < request.prompt_length):
            if left:
                chunks.append(request.chunk(left))
                left -= len(chunks[-1].token_ids)
        for request in list(self.waiting.values()):
            if not left or len(self.running) == self._most_sequences:
                break
            if self.blocks.coming(request):
                continue
            if not self.blocks.open(request):
                break
            self.running[request.id] = self.waiting.pop(request.id)
            chunks.append(request.chunk(left))
            left -= len(chunks[-1].token_ids)
        return chunks

    def remove(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        if request := self.running.pop(request_id, None):
            self.blocks.close(request)

    def has(self, request_id: int) -> bool:
        return request_id in self.waiting or request_id in self.running
