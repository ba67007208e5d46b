// Markdown that arrives in pieces. Finished lines are read once; only the open paragraph or line is drawn again.

import { Blocks } from "./blocks.js";
import { element } from "./dom.js";

// Such a line may yet become anything. Drawn as it is, a list's first `-` would turn the line above into a heading.
const UNDECIDED = /^[\s>#*+=_`~|:-]{0,200}$/;

export class Markdown {
  node = element("div", { className: "markdown" });
  #blocks = new Blocks(this.node);
  #unread = "";
  #draft = []; // the nodes that show what is unfinished

  add(text) {
    this.#unread += text;
  }

  end() {
    if (this.#unread && !this.#unread.endsWith("\n")) this.add("\n");
  }

  draw() {
    for (const node of this.#draft) node.remove();
    const lines = this.#unread.split(/\r?\n/);
    this.#unread = lines.pop();
    for (const line of lines) this.#blocks.read(line);
    this.#draft = this.#blocks.draft(UNDECIDED.test(this.#unread) ? null : this.#unread);
  }
}
