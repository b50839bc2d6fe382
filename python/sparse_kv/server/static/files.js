// Text files that the user adds to a message.

const MAX_BYTES = 16 << 20; // about four million tokens

/** Returns a file's name and text, or throws an error that says why it has none. */
export async function readFile(file) {
  const instead = "index it with “sparse-kv index” and serve that";
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is larger than ${MAX_BYTES >> 20} MiB; ${instead}`);
  const text = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read; if it is a folder, ${instead}`));
    reader.readAsText(file);
  });
  if (/[\0\uFFFD]|^%PDF-/.test(text)) throw new Error(`${file.name} is not UTF-8 text; save it as that, or ${instead}`);
  if (!text.trim()) throw new Error(`${file.name} is empty`);
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") };
}

/** Returns a message's text. Files come first, so that another question about them finds them in the KV cache. */
export function withFiles(files, question) {
  return [...files.map(({ name, text }) => `File: ${name}\n\n${text}`), question].join("\n\n");
}
