// Renders the Markdown that models write as DOM nodes. HTML in it stays text, and images are never fetched.

import { element } from "./dom.js";

const MAX_DEPTH = 12; // of nested lists, quotations and emphasis
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>\[\]])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\[\]\n]{1,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /\*\*(?=\S)(?<strong>.{1,2000}?)(?<=\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.{1,2000}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,2000}?)(?<![\s*_])\k<mark>(?![\w*])/,
  ]
    .map((each) => each.source)
    .join("|"),
  "g",
);

/** Returns the nodes of a text. One that is still being written may end anywhere. */
export function render(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [node, next] = (readerAt(lines, at, depth) ?? paragraph)(lines, at, depth);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

/** Returns the function that reads the block which a line opens, or nothing for a paragraph's line. */
function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return codeBlock;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quotation;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
}

/** Returns the first line from `at` on that fails a test. */
function endOf(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines, at, depth) {
  const end = endOf(lines, at + 1, (line, i) => line.trim() && !readerAt(lines, i, depth));
  return [element("p", inline(lines.slice(at, end).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, title] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(6, marks.length + 1)}`, inline(title)), at + 1];
}

function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^\\s*${fence}${fence[0]}*\\s*$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  const copy = element("button", ["Copy"], { type: "button", hidden: !navigator.clipboard });
  copy.onclick = () => navigator.clipboard.writeText(code).then(() => (copy.textContent = "Copied"));
  const caption = element("figcaption", [element("span", [language]), copy]);
  return [element("figure", [caption, element("pre", [element("code", [code])])]), end + 1];
}

function quotation(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, { length: indent }, marker] = ITEM.exec(lines[at]);
  const isNumber = (text) => /\d/.test(text);
  const node = isNumber(marker) ? element("ol", [], { start: parseInt(marker) }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && isNumber(item[2]) === isNumber(marker); ) {
    const width = item[0].length;
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent + 1);
    const inner = [lines[at].slice(width), ...lines.slice(at + 1, end).map((line) => outdent(line, width))];
    node.append(element("li", blocks(inner, depth + 1)));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  return [element("table", [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))]), end];
}

function inline(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(at, match.index), span(match.groups, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(found, depth) {
  if (found.escaped) return found.escaped;
  if (found.code) return element("code", [found.code]);
  if (found.label) {
    const link = { href: found.target, title: found.target, target: "_blank", rel: "noopener noreferrer" };
    return element("a", inline(found.label, depth), link);
  }
  const tag = ["strong", "del", "em"].find((name) => found[name]);
  return element(tag, inline(found[tag], depth));
}
