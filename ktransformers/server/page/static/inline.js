// CommonMark within a block, in one pass. No pattern looks past the next place where it could begin again.

import { element } from "./dom.js";
import { bareAddress, link } from "./links.js";

const MAX_OPEN = 32; // marks that wait for their partner. It bounds both the search for one and the depth of the tree.
const MAX_RUN = 6; // more stars than that are decoration

const anyOf = (...patterns) => new RegExp(patterns.map((pattern) => pattern.source).join("|"), "gi");

const TEX = anyOf(
  /\\\((?:(?!\\[()])[^`])+\\\)/,
  /\\\[(?:(?!\\[[\]])[^`])+\\\]/,
  /\$\$[^$`]+\$\$/,
  /\$(?!\s)[^$`\n]+(?<![\s\\])\$(?!\w)/, // which leaves prices and shell variables alone
);
const TOKEN = anyOf(
  new RegExp(`(?<tex>${TEX.source})`),
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<newline>\\?\n)/,
  /(?<br><br ?\/?>)/,
  /(?<ticks>`+)/,
  /(?<run>\*+|_+|~+)/,
  /(?<opening>!?\[)/,
  /(?<closing>\])/,
  /<(?<enclosed>(?:https?|mailto):[^\s<>]+)>/,
  /(?<bare>\bhttps?:\/\/\w[!#-;=?-Z_a-z~\u00c0-\u052f]*)/,
  /&(?<entity>[a-z]{2,6}|#\d{1,7}|#x[\da-f]{1,6});/,
);
const DESTINATION = /\(\s*(?:<([^<>\n]+)>|((?:[^\s()]|\([^\s()]*\))+))(?:\s+(?:"([^"]*)"|'([^']*)'))?\s*\)/y;

const ENTITIES = new Map(Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" }));
const PUNCTUATION = /[\p{P}\p{S}]/u;
const CJK = /[\u2e80-\u9fff\uac00-\ud7af\uff00-\uffef]/;

/** Returns nodes and strings. */
export const inline = (text, { isCell = false } = {}) => new Reader(text, isCell).read();

class Reader {
  #text;
  #isCell;
  #position = 0;
  #nodes = []; // a mark is there as text, until its partner is found
  #open = []; // {mark, index in #nodes}, and for emphasis {length, canClose} of its whole run
  #lastTicks = new Map(); // where the last run of backticks of each length is

  constructor(text, isCell) {
    this.#text = text;
    this.#isCell = isCell;
    for (const found of text.matchAll(/`+/g)) this.#lastTicks.set(found[0], found.index);
  }

  read() {
    for (;;) {
      TOKEN.lastIndex = this.#position;
      const found = TOKEN.exec(this.#text);
      const plain = this.#text.slice(this.#position, found?.index);
      if (plain) this.#nodes.push(plain);
      if (!found) return this.#nodes.filter(Boolean);
      this.#position = TOKEN.lastIndex;
      this.#nodes.push(this.#token(found) ?? found[0]);
    }
  }

  /** What stands for it, or nothing if that is its own text. */
  #token({ index, groups: { tex, escaped, newline, br, ticks, run, opening, closing, enclosed, bare, entity } }) {
    if (tex) return element("span", { className: "tex" }, [tex]); // as Markdown, it would lose backslashes and stars
    if (escaped) return escaped;
    if (newline) return element("br");
    if (br) return this.#isCell ? element("br") : null; // a cell has no other way to break a line
    if (ticks) return this.#code(ticks);
    if (run) return this.#emphasis(run, index);
    if (opening) return this.#wait({ mark: opening });
    if (closing) return this.#link();
    if (enclosed) return link(enclosed);
    if (entity) return character(entity);
    const address = bareAddress(bare);
    this.#position = index + address.length;
    return link(address);
  }

  #wait(opener) {
    this.#open.push({ ...opener, index: this.#nodes.length });
    if (this.#open.length > MAX_OPEN) this.#open.shift();
  }

  #code(ticks) {
    if (!(this.#lastTicks.get(ticks) >= this.#position)) return null;
    const runs = /`+/g;
    runs.lastIndex = this.#position;
    while (runs.exec(this.#text)[0] !== ticks);
    const code = this.#text.slice(this.#position, runs.lastIndex - ticks.length).replaceAll("\n", " ");
    this.#position = runs.lastIndex;
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    return element("code", {}, [isPadded ? code.slice(1, -1) : code]);
  }

  /** An image is a link too, as loading it would tell another server what the model has written. */
  #link() {
    const at = this.#open.findLastIndex(({ mark }) => mark.endsWith("["));
    if (at < 0) return null;
    const [{ index }] = this.#open.splice(at, 1);
    DESTINATION.lastIndex = this.#position;
    const [whole, enclosed, plain, title, singleQuoted] = DESTINATION.exec(this.#text) ?? [];
    if (!whole) return null;
    const label = this.#nodes.slice(index + 1);
    const made = link((enclosed ?? plain).replace(/\\([!-/:-@[-`{-~])/g, "$1"), label.length ? label : undefined);
    if (!made) return null;
    made.title = title ?? singleQuoted ?? "";
    this.#position += whole.length;
    [this.#nodes.length, this.#open.length] = [index, at];
    return made;
  }

  /** Returns what is left of the run once it has closed all that it can. */
  #emphasis(run, index) {
    const [mark, length] = [run[0], run.length];
    if (mark === "~" ? length !== 2 : length > MAX_RUN) return run;
    const { canOpen, canClose } = sides(mark, this.#text[index - 1] ?? " ", this.#text[index + length] ?? " ");
    // CommonMark's rule of three keeps the inner marks of *a**b**c* from closing the outer ones.
    const fits = (opener) =>
      opener.mark === mark && !((canOpen || opener.canClose) && (opener.length + length) % 3 === 0 && length % 3);
    for (let at; canClose && run && (at = this.#open.findLastIndex(fits)) >= 0; ) {
      const { index: start } = this.#open[at];
      const used = Math.min(2, run.length, this.#nodes[start].length);
      const tag = mark === "~" ? "s" : used === 2 ? "strong" : "em";
      this.#nodes.push(element(tag, {}, this.#nodes.splice(start + 1)));
      this.#nodes[start] = this.#nodes[start].slice(used);
      this.#open.length = this.#nodes[start] ? at + 1 : at;
      run = run.slice(used);
    }
    if (canOpen && run) this.#wait({ mark, length, canClose });
    return run;
  }
}

/** CommonMark's rules, but for Chinese, Japanese and Korean, where no space follows the colon of **注意：**. */
function sides(mark, before, after) {
  const isLoose = mark !== "_" && CJK.test(before + after);
  const flanks = (inner, outer) =>
    /\S/.test(inner) && (isLoose || !PUNCTUATION.test(inner) || /\s/.test(outer) || PUNCTUATION.test(outer));
  const [left, right] = [flanks(after, before), flanks(before, after)];
  if (mark !== "_") return { canOpen: left, canClose: right };
  return {
    canOpen: left && (!right || PUNCTUATION.test(before)),
    canClose: right && (!left || PUNCTUATION.test(after)),
  };
}

function character(entity) {
  if (!entity.startsWith("#")) return ENTITIES.get(entity);
  const code = Number(`0${entity.slice(1)}`);
  return code > 0 && code <= 0x10ffff ? String.fromCodePoint(code) : null;
}
