// The server's OpenAI API, as the page uses it.

const KEY = "sparse-kv API key";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Keeps the API key until the tab is closed. */
export function setKey(key) {
  sessionStorage.setItem(KEY, key);
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.error?.message ?? `the server answered ${response.status}`, response.status);
}

/** Returns the model, and then each index that is served. */
export async function models() {
  return (await (await call("v1/models")).json()).data;
}

/** Yields the chunks of an answer as they arrive. */
export async function* answer(model, messages, signal) {
  const request = { model, messages, stream: true, return_progress: true };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, 500);
      yield chunk;
    }
  }
  throw new ApiError("the connection ended before the answer did", 500);
}
