// Reading server-sent events. EventSource cannot POST, and does not expose an error response.

export async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = part.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) {
      const data = line.startsWith("data:") && line.slice("data:".length).trim();
      if (data) yield data === "[DONE]" ? { done: true } : JSON.parse(data);
    }
  }
}
