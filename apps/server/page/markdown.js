"use strict";

// Markdown becomes elements and text nodes, and is never parsed as HTML. Pictures stay text, so nothing is loaded.

function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

const SPAN = new RegExp([
  /\\(?<escaped>[\\`*_[\]|~])/,
  /(?<ticks>`{1,3})(?<code>[^`\n]+)\k<ticks>/,
  /\*\*(?<strong>[^\n]{1,500}?)\*\*/,
  /~~(?<del>[^~\n]+)~~/,
  /\*(?<em>[^*\s](?:[^*\n]*[^*\s])?)\*/,
  /\b_(?<underlined>[^_\n]+)_\b/,
  /(?<!!)\[(?<label>[^[\]\n]+)\]\((?<href>https?:\/\/[^\s()]+)\)/,
].map(part => part.source).join("|"), "g");

function spans(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    const { escaped, code, strong, del, em, underlined, label, href } = match.groups;
    nodes.push(text.slice(done, match.index));
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", [code]));
    else if (href) nodes.push(element("a", [label], { href, target: "_blank", rel: "noopener noreferrer" }));
    else nodes.push(element(strong ? "strong" : del ? "del" : "em", spans(strong ?? del ?? em ?? underlined)));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

const FENCE = /^\s*(```+|~~~+)/, HEADING = /^(#{1,6})\s+(.*)/, RULE = /^\s*([-*_])(\s*\1){2,}\s*$/, QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/, TABLE_RULE = /^\s*\|?\s*:?-+:?\s*\|[-:|\s]*$/;
const MAX_NESTING = 12;

// Each takes its block from the front of `lines`, which are in reverse order, or returns nothing.
const BLOCKS = [
  function fence(lines) {
    const mark = lines.at(-1).match(FENCE)?.[1];
    if (!mark) return;
    lines.pop();
    const code = takeWhile(lines, line => !line.trim().startsWith(mark));
    lines.pop();
    return element("pre", [element("code", [code.join("\n")])]);
  },
  function heading(lines) {
    if (!HEADING.test(lines.at(-1))) return;
    const [, level, text] = lines.pop().match(HEADING);
    return element(`h${level.length}`, spans(text));
  },
  function rule(lines) {
    if (!RULE.test(lines.at(-1))) return;
    lines.pop();
    return element("hr");
  },
  function quote(lines, depth) {
    const quoted = takeWhile(lines, line => QUOTE.test(line)).map(line => line.replace(QUOTE, ""));
    if (quoted.length) return element("blockquote", blocks(quoted, depth + 1));
  },
  function list(lines, depth) {
    const first = lines.at(-1).match(ITEM);
    if (!first) return;
    const items = [];
    for (let start; (start = lines.at(-1)?.match(ITEM)) && !start[2] === !first[2];) {
      const indent = new RegExp(`^\\s{${start[1].length + 2},${start[0].length}}`);
      const head = lines.pop().slice(start[0].length);
      const rest = takeWhile(lines, line => !line.trim() || indent.test(line)).map(line => line.replace(indent, ""));
      items.push(element("li", blocks([head, ...rest], depth + 1)));
    }
    return first[2] ? element("ol", items, { start: first[2] }) : element("ul", items);
  },
  function table(lines) {
    if (!lines.at(-1).includes("|") || !TABLE_RULE.test(lines.at(-2) ?? "")) return;
    const [head, , ...body] = takeWhile(lines, line => line.includes("|"));
    const cells = line => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    const row = (line, tag) => element("tr", cells(line).map(cell => element(tag, spans(cell.trim()))));
    return element("table", [row(head, "th"), ...body.map(line => row(line, "td"))]);
  },
];

function takeWhile(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines.at(-1))) taken.push(lines.pop());
  return taken;
}

function paragraph(lines) {
  const goesOn = line => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some(start => start.test(line)) &&
    !TABLE_RULE.test(lines.at(-2) ?? "");
  return element("p", spans([lines.pop(), ...takeWhile(lines, goesOn)].join("\n")));
}

function blocks(inOrder, depth = 0) {
  const lines = [...inOrder].reverse(), nodes = [];
  while (takeWhile(lines, line => !line.trim()), lines.length) {
    let node;
    for (const take of depth < MAX_NESTING ? BLOCKS : []) node ??= take(lines, depth);
    nodes.push(node ?? paragraph(lines));
  }
  return nodes;
}

const markdown = text => blocks(text.split(/\r?\n/));
