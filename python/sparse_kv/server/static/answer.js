// One answer on the page: the prompt's progress, then the reasoning and the text, then its figures.

import { render } from "./markdown.js";

const count = (number) => Math.round(number).toLocaleString("en");
const seconds = (value) => (value < 100 ? `${value.toFixed(1)} s` : `${count(value / 60)} min`);

export class Answer {
  text = "";
  reasoning = "";
  node = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  #figures = [];
  #rendered = "";

  /** Takes one chunk of the stream. */
  add({ choices: [choice], prompt_progress: progress, timings }) {
    this.text += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning_content ?? "";
    if (progress) this.#showProgress(progress);
    if (choice?.finish_reason === "length") this.#figures.push("The context is full");
    if (timings) this.#figures.push(...describe(timings));
  }

  /** Shows what has arrived. */
  draw() {
    if (this.text || this.reasoning) this.#part(".reading").hidden = true;
    this.#part("details").hidden = !this.reasoning.trim();
    this.#part("summary").textContent = this.node.ariaBusy === "true" && !this.text ? "Reasoning…" : "Reasoning";
    this.#part(".reasoning").textContent = this.reasoning.trim();
    if (this.text !== this.#rendered) this.#part(".text").replaceChildren(...render((this.#rendered = this.text)));
    this.#part(".figures").textContent = this.#figures.join(" · ");
  }

  /** Marks the answer as complete, with a remark if it ended early. */
  end(remark) {
    if (remark) this.#figures.unshift(remark);
    this.node.ariaBusy = "false";
    this.#part(".reading").hidden = true;
    this.draw();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showProgress({ total, cache, processed, time_ms: time }) {
    const rate = (1000 * (processed - cache)) / time;
    const parts = [`Reading ${count(processed)} of ${count(total)} tokens`];
    if (cache) parts.push(`${count(cache)} cached`);
    if (rate > 0 && isFinite(rate)) parts.push(`${count(rate)} tokens/s`);
    Object.assign(this.#part("progress"), { max: total, value: processed });
    this.#part(".reading span").textContent = parts.join(" · ");
  }
}

function describe(timings) {
  const speed = timings.predicted_per_second;
  return [
    `${count(timings.cache_n)} tokens cached`,
    `${count(timings.prompt_n)} read in ${seconds(timings.prompt_ms / 1000)}`,
    `${count(timings.predicted_n)} written${speed ? ` at ${speed.toFixed(1)} tokens/s` : ""}`,
    `${Number((100 * timings.attended_share).toPrecision(2))}% attended`,
  ];
}
