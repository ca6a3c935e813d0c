// The list of episodes, and its filters, which live in the address.

import {
  api, chip, empty, episodeUrl, excerpt, h, number, params, percent, run, seconds, short, statusChip, table, taskOf,
  thumbIcon, thumbnails, url, weighted, when, words,
} from "./dom.js";

const query = Object.fromEntries(params);

// Each request searches for a moment and says where it stopped. They follow each other until the page is full.
// The browser's history keeps the result, so that Back shows it at once, however long the search took.
export async function load(show) {
  const kept = history.state;
  if (kept) show(kept);
  let found = { episodes: [], before: query.before };
  do {
    const part = await api("/api/episodes", { ...query, before: found.before, found: found.episodes.length });
    const episodes = [...found.episodes, ...part.episodes];
    found = { ...part, episodes, searching: part.before !== null && episodes.length < part.page };
    if (found.searching && kept && (!kept.searching || episodes.length < kept.episodes.length)) continue;
    if (part.episodes.length || !found.searching) history.replaceState(found, "");
    show(found);
  } while (found.searching);
  return found;
}

function submit(event) {
  event.preventDefault();
  location.assign(url("/episodes", Object.fromEntries(new FormData(event.currentTarget))));
}

// A page that Back brings out of the browser's cache still holds what was typed to leave it.
addEventListener("pageshow", () => document.querySelector(".filters")?.reset());

export function frame() {
  const input = (label, name, more) => h(`label.${name}`, label, h("input", { name, value: query[name], ...more }));
  const choice = (label, name, options) => h("label", label, h("select", { name, "aria-label": label },
    ["", ...options].map((value) => h("option", { value, selected: value === query[name] }, words(value || "any")))));
  return [h("h1", "Episodes"), h("form.card.filters", { onsubmit: submit, autocomplete: "off" },
    input("Text", "text", { type: "search", placeholder: "In messages or output" }),
    input("Step", "step", { type: "number", min: 0 }), input("Task", "task"), input("Agent", "agent"),
    input("Reward from", "min", { type: "number", step: "any" }),
    input("Reward to", "max", { type: "number", step: "any" }),
    choice("Status", "status", ["completed", "failed", "timed_out", "running", "outage", "interrupted"]),
    choice("Phase", "phase", ["train", "eval", "live", "imported"]),
    choice("Thumb", "thumb", ["up", "down"]),
    query.skipped && input("Skipped as", "skipped"),
    query.evaluation && input("Evaluation", "evaluation"),
    h("button.primary", "Filter"),
    params.size > Number(run > 0) && h("a.button", { href: url("/episodes") }, "Clear"))];
}

// What an episode answered, or else why it did not, and what its task wanted.
export const answer = ({ answer, cause, expected }) => [
  h(`span.clip.mono.${cause ? "bad" : ""}`, { title: cause ?? answer }, cause ?? answer),
  expected && h("small.clip", { title: expected }, "expected ", h("span.mono", expected))];

function parts({ rewards, weights }) {
  const text = rewards.map((each) => `${each.agent ? `${each.agent}'s ` : ""}${each.name} ${weighted(each, weights)}`);
  const isPlain = rewards.length < 2 && rewards.every((each) => !each.agent && !Object.hasOwn(weights, each.name));
  return !isPlain && h("small.clip.parts", { title: text.join("\n") }, text.join(", "));
}

export function view({ episodes, before, searched, searching }) {
  const origin = (each) => (each.trained_step ? `step ${each.trained_step}` : `${each.phase}, v${each.policy_version}`);
  return [
    frame(),
    episodes.length > 0 && h("section.card.list", table([
      ["Episode", (each) => [
        thumbnails(each),
        h("a.stop.clip", { href: episodeUrl(each.id, { text: query.text }) }, each.prompt || each.id),
        h("small.clip", h("span.mono", short(each.id)), each.agent && ` · ${each.agent}`,
          each.hit && [" · ", excerpt(each.hit.excerpt)]),
        h("div.narrow", answer(each))], "wide"],
      ["Answer", answer, "wide.extra"],
      ["Reward", (each) => [each.thumb !== null && [thumbIcon(each.thumb), " "], h("b", number(each.reward)),
        parts(each)], "figure"],
      ["Status", (each) => [statusChip(each), " ", each.parent_id && chip("branch"),
        each.guide && chip(`guided: ${each.guide}`)], "status"],
      ["From", origin, "extra"],
      ["Task", (each) => h("a.clip.short", { href: url("/episodes", taskOf(each)) }, short(each.task_id)), "extra"],
      ["Calls", (each) => each.recorded, "figure.extra"],
      ["Took", (each) => each.ended && seconds(each.ended - each.started), "figure.extra"],
      ["Began", (each) => when(each.started, { second: "2-digit" }), "muted.extra"],
    ], episodes)),
    searching ? empty(`Searching: ${percent(searched)} of the run so far.`)
      : !episodes.length && empty("No episode matches."),
    h("div.row.pages",
      query.before && h("a.button", { href: url("/episodes", { ...query, before: null }) }, "← Newest"),
      before && !searching && h("a.button", { href: url("/episodes", { ...query, before }) }, "Older →")),
  ];
}
