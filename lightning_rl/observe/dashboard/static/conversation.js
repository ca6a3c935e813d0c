// Messages and calls, as both the episode's page and the comparisons show them.

import { chip, count, excerpt, h, number, picture, seconds, signed, tone, words } from "./dom.js";

const LONG = 700;

function indented(json) {
  try {
    const parsed = JSON.parse(json);
    const plain = parsed?.constructor === Object && !/\d{16}/.test(json); // JavaScript would round a longer number
    const value = (each) => (typeof each === "string" ? each : JSON.stringify(each));
    return plain ? Object.entries(parsed).map(([name, each]) => h("div", h("span.muted", `${name}: `), value(each)))
      : json;
  } catch {
    return json;
  }
}

const folded = (summary, text) => h("details", h("summary", summary), h("div.text", text));
const found = (hit) => hit && h("div.hit", excerpt(hit, 60));
const attachment = ({ image, kind, address }) => image ? picture(image)
  : h("div", chip(words(kind)), address && h("small", ` ${address} (not loaded)`));
const isText = (part) => typeof part === "string";

function body({ parts, reasoning, tool_calls }, fold) {
  const written = (text) => fold && text.length > LONG ? folded(h("span.preview", text.slice(0, LONG / 3), "…"), text)
    : text && h("div.text", text);
  return [
    reasoning && folded("Reasoning", reasoning),
    parts.map((part) => (isText(part) ? written(part) : attachment(part))),
    tool_calls.map(([name, values]) => h("div.tool-call.mono", h("b", "→ ", name), h("div.text", indented(values)))),
  ];
}

const message = (each) => h("div.message", { "data-role": each.role }, h("span.role", each.role),
  h("div", each.name && h("b.mono", each.role === "tool" && "← ", each.name), found(each.hit), body(each, true)));

// A long prompt, such as one with worked examples, shows its two ends.
export const prompt = (all) => all.length < 6 ? all.map(message) : [message(all[0]),
  h("details.earlier", { open: all.slice(1, -1).some((each) => each.hit) },
    h("summary", `${all.length - 2} more messages`), all.slice(1, -1).map(message)),
  message(all.at(-1))];

function tinted(tokens) {
  return h("div.text.tokens", tokens.map(([text, logprob]) => {
    const chance = Math.exp(logprob);
    return h("span", { style: `--doubt:${(1 - chance).toFixed(2)}`, title: `${number(100 * chance)}% likely` },
      text.replaceAll("\n", "↵\n"));
  }));
}

// An agent that rewrites its first message, or drops it, shares no beginning with its earlier calls.
const origin = ({ earlier, messages }) => earlier ? `after ${count(earlier, "earlier message")}`
  : messages.some(({ role }) => role === "assistant") ? "with a history of its own" : "a new conversation";

export function call(each, { tint = false, messages = each.messages, brief = false, named = true } = {}) {
  const { reply } = each;
  const tokens = tint && each.tokens?.length ? each.tokens : null;
  // The tokens stand in for a reply that they spell out, and go below one that was parsed from them.
  const said = reply?.parts.every(isText) && reply.parts[0];
  const spelt = tokens && said && !reply.tool_calls.length &&
    tokens.map(([text]) => text).join("").includes(said);
  return h("article.call", brief ? {} : { id: `call-${each.place}`, tabindex: -1, class: "stop" },
    h("div.row.about",
      h("b", `Call ${each.place}`), named && each.agent && chip(each.agent, "busy"),
      each.choice > 0 && chip(`choice ${each.choice}`),
      !brief && h("small", `${number(each.input_tokens)} + ${count(each.output_tokens, "token")} · `,
        seconds(Math.max(0, each.ended - each.started)),
        each.place > 0 && ` · ${origin(each)}`),
      h("span.gap"),
      each.finish_reason === "length" && chip("cut off", "bad"),
      each.guided && chip("guided"),
      each.skipped && chip(`not trained: ${words(each.skipped)}`),
      each.reward != null && chip(`reward ${number(each.reward)}`, tone(each.reward)),
      each.advantage != null && chip(`advantage ${signed(each.advantage)}`, tone(each.advantage))),
    prompt(messages),
    (reply || tokens) && h("div.message.reply", h("span.role", "model"),
      h("div", found(reply?.hit), reply && !spelt && body(reply), tokens && tinted(tokens))),
    each.error && h("div.message.failure", h("span.role", "error"), h("div.text", each.error)));
}
