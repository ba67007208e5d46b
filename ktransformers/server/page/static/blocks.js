// CommonMark's blocks and GitHub's tables, a line at a time.

import { copyButton } from "./copy.js";
import { element } from "./dom.js";
import { inline } from "./inline.js";
import { alignments, row } from "./tables.js";

const MAX_DEPTH = 32; // deeper markers are text, as a browser gives up on a very deep tree

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-+*]|(\d{1,9})[.)])(?=[ \t]|$)/;
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)(.*)/s;
const UNDERLINE = /^ {0,3}(?:(=+)|-+)[ \t]*$/;
const RULE = /^ {0,3}([-*_])[ \t]*\1[ \t]*\1(?:\1|[ \t])*$/;
const MATHS = { $$: "$$", "\\[": "\\]" }; // what closes each

/**
 * Nodes are only ever appended, and `#containers` and `#leaf` are replaced but never changed.
 * That is what lets a draft be taken back, whatever the size of the list, table or code that it is in.
 */
export class Blocks {
  #containers; // from the root inwards: {node}, with `isQuote` or with an item's `indent`
  #leaf = {}; // the open block: {paragraph, lastLine, closer}, {code, fence, indent}, {code, blanks} or {body, aligns}
  #appended = [];

  constructor(root) {
    this.#containers = [{ node: root }];
  }

  read(line) {
    let { rest, depth } = this.#continued(line);
    const isInLeaf = () => depth === this.#containers.length;
    if (isInLeaf() && (this.#readCode(rest) || this.#readMaths(rest) || this.#readUnderline(rest))) return;

    for (let opened; depth <= MAX_DEPTH && (opened = this.#openContainer(rest, depth)); depth++) rest = opened.rest;

    const { paragraph, body, aligns } = this.#leaf;
    const text = rest.trimStart();
    if (!text) this.#close(depth);
    else if (this.#openLeaf(rest, depth)) return;
    else if (paragraph) this.#leaf = withLine(this.#leaf, text); // even if not indented
    else if (body && isInLeaf()) this.#append(row("td", text, aligns), body);
    else this.#close(depth, withLine({}, text));
  }

  /** Draws what there would be if the text ended with this line, and returns the nodes that it took. */
  draft(line) {
    const copy = new Blocks();
    [copy.#containers, copy.#leaf] = [this.#containers, this.#leaf];
    if (line !== null) copy.read(line);
    copy.#close(1);
    this.#appended = [];
    return copy.#appended;
  }

  /** How many containers the line stays in, and what is left of it inside them. */
  #continued(line) {
    let [rest, depth] = [line, 1];
    for (const { isQuote, indent } of this.#containers.slice(1)) {
      if (isQuote ? !QUOTE.test(rest) : rest.trim() && indentOf(rest) < indent) break;
      rest = isQuote ? rest.replace(QUOTE, "") : dedent(rest, indent);
      depth++;
    }
    return { rest, depth };
  }

  #readCode(line) {
    const { code, fence, indent, blanks } = this.#leaf;
    if (fence) {
      const mark = line.trim();
      if (indentOf(line) < 4 && mark.startsWith(fence) && !mark.replaceAll(fence[0], "")) this.#leaf = {};
      else this.#appendCode(dedent(line, indent));
    } else if (code && !line.trim()) {
      this.#leaf = { code, blanks: `${blanks}\n` }; // they belong to it only if more follows
    } else if (code && indentOf(line) >= 4) {
      this.#appendCode(blanks + dedent(line, 4));
      this.#leaf = { code, blanks: "" };
    } else {
      return false;
    }
    return true;
  }

  /** In display maths, a line that starts with a sign is no item or underline. As in TeX, a blank one ends it. */
  #readMaths(line) {
    if (!this.#leaf.closer || !line.trim()) return false;
    this.#leaf = withLine(this.#leaf, line.trimStart());
    return true;
  }

  /** A line can make a heading of the paragraph above it, or a table's head of that paragraph's last line. */
  #readUnderline(line) {
    const { paragraph, lastLine } = this.#leaf;
    if (!paragraph) return false;
    const underline = UNDERLINE.exec(line);
    if (underline) {
      this.#leaf = {};
      this.#append(textBlock(underline[1] ? "h1" : "h2", paragraph));
      return true;
    }
    const aligns = alignments(lastLine, line);
    if (!aligns) return false;
    const head = element("thead", {}, [row("th", lastLine, aligns)]);
    const body = element("tbody");
    this.#leaf = { paragraph: paragraph.slice(0, -lastLine.length) };
    this.#close(this.#containers.length, { body, aligns });
    this.#append(element("div", { className: "table" }, [element("table", {}, [head, body])]));
    return true;
  }

  #openContainer(line, depth) {
    if (QUOTE.test(line)) {
      this.#close(depth);
      this.#enter({ node: this.#append(element("blockquote")), isQuote: true });
      return { rest: line.replace(QUOTE, "") };
    }
    const [marker, number] = ITEM.exec(line) ?? [];
    if (!marker || RULE.test(line)) return null;
    const content = line.slice(marker.length);
    const interrupts = this.#leaf.paragraph && depth === this.#containers.length;
    if (interrupts && (!content.trim() || Number(number ?? 1) !== 1)) return null; // as in a sentence that ends "2024."

    this.#close(depth);
    let list = this.#containers.at(-1).node.lastChild;
    if (list?.dataset.marker !== marker.at(-1)) {
      list = this.#append(number ? element("ol", { start: Number(number) }) : element("ul"));
      list.dataset.marker = marker.at(-1);
    }
    const gap = content.trim() && indentOf(content) <= 4 ? indentOf(content) : 1;
    const width = content.startsWith("\t") ? 4 - (marker.length % 4) : gap;
    this.#enter({ node: this.#append(element("li"), list), indent: marker.length + width });
    return { rest: dedent(content, gap) };
  }

  /** Any but a paragraph. */
  #openLeaf(line, depth) {
    let found;
    if ((found = FENCE.exec(line))) {
      const [, spaces, fence, info] = found;
      this.#close(depth, { code: element("code"), fence, indent: spaces.length });
      this.#append(codeBlock(this.#leaf.code, info.trim().split(/\s/, 1)[0]));
    } else if (indentOf(line) >= 4 && !this.#leaf.paragraph) {
      this.#close(depth, { code: element("code"), blanks: "" });
      this.#append(codeBlock(this.#leaf.code, ""));
      this.#readCode(line);
    } else if ((found = HEADING.exec(line))) {
      this.#close(depth);
      this.#append(textBlock(`h${found[1].length}`, found[2].replace(/(?:^|\s)#+\s*$/, "")));
    } else if (RULE.test(line)) {
      this.#close(depth);
      this.#append(element("hr"));
    } else {
      return false;
    }
    return true;
  }

  /** Ends the leaf, and all but `depth` containers. */
  #close(depth, nextLeaf = {}) {
    if (this.#leaf.paragraph) this.#append(textBlock("p", this.#leaf.paragraph));
    this.#containers = this.#containers.slice(0, depth);
    this.#leaf = nextLeaf;
  }

  #enter(container) {
    this.#containers = [...this.#containers, container];
  }

  #appendCode(line) {
    this.#append(new Text(`${line}\n`), this.#leaf.code);
  }

  #append(node, parent = this.#containers.at(-1).node) {
    this.#appended.push(node);
    return parent.appendChild(node);
  }
}

/** The paragraph with another line. It has a `closer` while it is within display maths. */
function withLine({ paragraph, closer }, line) {
  const [awaited, rest] = closer ? [closer, line] : [MATHS[line.slice(0, 2)], line.slice(2)];
  return {
    paragraph: paragraph ? `${paragraph}\n${line}` : line,
    lastLine: line,
    closer: awaited && !rest.includes(awaited) ? awaited : null,
  };
}

const textBlock = (tag, text) => element(tag, { dir: "auto" }, inline(text.trim()));

function codeBlock(code, language) {
  const copy = copyButton(() => code.textContent.slice(0, -1)); // with its last newline, a shell would run it at once
  const caption = element("figcaption", {}, [element("span", {}, [language]), copy]);
  return element("figure", {}, [caption, element("pre", {}, [code])]);
}

/** In columns. */
function indentOf(line) {
  let columns = 0;
  for (const blank of /^[ \t]*/.exec(line)[0]) columns += blank === "\t" ? 4 - (columns % 4) : 1;
  return columns;
}

/** Takes off at most so many columns. Tabs beyond them stay tabs, which a Makefile needs. */
function dedent(line, columns) {
  let [taken, index] = [0, 0];
  while (taken < columns && (line[index] === " " || line[index] === "\t")) {
    taken += line[index++] === "\t" ? 4 - (taken % 4) : 1;
  }
  return " ".repeat(Math.max(taken - columns, 0)) + line.slice(index);
}
