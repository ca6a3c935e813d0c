// One episode: its conversation, its rewards, its spans and what its agent printed.

import { call } from "./conversation.js";
import {
  api, beforeAndAfter, card, chip, count, empty, episodeUrl, excerpt, h, number, params, redraw, seconds, short,
  statusChip, sum, taskOf, thumbIcon, tile, url, weighted, when,
} from "./dom.js";

const text = params.get("text");
let tint = true, refusal = "";

const named = () => params.get("id") ?? decodeURIComponent(location.pathname.slice("/episodes/".length));
const callUrl = (place) => episodeUrl(named(), { text, call: place });
export const load = () =>
  api("/api/episode", { id: named(), text, call: location.hash.match(/^#call-(\d+)$/)?.[1] ?? params.get("call") });

export function opened({ chosen }) {
  const target = document.getElementById(`call-${chosen}`);
  target?.focus({ preventScroll: true });
  (target?.querySelector(".hit") ?? target)?.scrollIntoView();
}

function thumbs({ id, thumb }, teaches, isNameTaken) {
  const press = (name) => async () => {
    refusal = await api("/api/thumb", { id, thumb: name }, "POST")
      .then(() => "", (error) => `The thumb was not stored: ${error.message}`);
    dispatchEvent(new Event(refusal ? "redraw" : "refresh"));
  };
  return card("Your mark",
    h("div.row", [["up", 1], ["down", 0]].map(([name, value]) => h("button",
      { "aria-label": `Thumbs ${name}`, "aria-pressed": String(thumb === value),
        onclick: press(thumb === value ? null : name) },
      thumbIcon(value), `Thumbs ${name}`))),
    h("small", teaches ? "Until a step has used this episode, it also counts as a reward of 1 or 0. "
      : isNameTaken ? "It changes no reward, and the one named “thumbs” stays as it was given. "
        : "It changes no reward. ", thumb !== null && "Press it again to take it back."),
    h("p.bad", { role: "alert" }, refusal));
}

function rewards({ rewards, weights, calls, phase }) {
  const target = ({ response_id, agent }) => {
    const place = calls.find((each) => each.response_id === response_id)?.place;
    const apart = response_id && !["live", "imported"].includes(phase) && "not in the episode's sum";
    return [response_id && (place == null ? "one call" : `call ${place}`), agent && `for ${agent}`, apart]
      .filter(Boolean).join(", ");
  };
  return rewards.length > 0 && card("Rewards", h("div", rewards.map((each) => h("div.reward",
    h("div.row", h("span", each.name), h("small", target(each)), each.judge && chip(`model-labelled by ${each.judge}`),
      h("span.gap"), h("b", weighted(each, weights))),
    each.reason && h("p.text.muted", each.reason),
    each.comment && h("p.text", h("span.muted", "Comment: "), each.comment),
    each.correction && h("p.text", h("span.muted", "Correction: "),
      typeof each.correction === "string" ? each.correction : JSON.stringify(each.correction))))));
}

// It stays in sight, to go to any call or to the next hit.
function toolbar({ recorded, calls }, hits) {
  const go = (event) => (event.preventDefault(), location.assign(callUrl(new FormData(event.target).get("call"))));
  const sampled = calls.some((each) => each.tokens.length);
  const inCalls = hits.filter((hit) => hit.call !== null);
  return h("div.row.toolbar", h("h2", "Conversation"),
    recorded > 5 && h("form", { onsubmit: go }, h("input", { name: "call", type: "number", min: 0, max: recorded - 1,
      required: true, "aria-label": "Go to call", placeholder: `Go to call 0–${recorded - 1}` })),
    h("span.gap"),
    sampled && tint && h("small.scale.extra", "likely", h("i"), "unlikely"),
    sampled && h("button", { "aria-pressed": String(tint), onclick: () => ((tint = !tint), redraw()) }, "Tokens"),
    inCalls.length > 0 && h("small.hits", `“${text}” is in ${count(inCalls.length, "call")}: `,
      inCalls.map(({ call }) => [h("a", { href: callUrl(call) }, call), " "])));
}

function additions({ calls }) {
  const byAgent = new Map(calls.filter((each) => each.additions).map((each) => [each.agent, each.additions]));
  return byAgent.size > 0 && card("Added to the prompt", [...byAgent].map(([agent, { version, episodes }]) =>
    h("div.row", h("span", `Version ${version}`), h("small", agent),
      episodes.map((id, place) => h("a", { href: episodeUrl(id) }, `example ${place + 1}`)))));
}

function waterfall(episode, spans, more) {
  const calls = episode.calls.map((each) =>
    ({ ...each, name: `call ${each.place} ${each.agent ?? ""}`, parent_id: episode.span_id }));
  const all = [...calls, ...spans].sort((one, other) => one.started - other.started);
  const start = Math.min(episode.started, all[0]?.started ?? Infinity);
  const end = Math.max(episode.ended ?? start, ...all.map((span) => span.ended));
  const [children, seen] = [Map.groupBy(all, (span) => span.parent_id), new Set()];
  const share = (time) => (100 * time) / (end - start || 1);
  function rows(span, depth) {
    if (seen.has(span)) return null;
    seen.add(span);
    const kind = span.error ? "bad" : span.place == null ? "" : "busy";
    const bar = [h("span.clip", { style: `padding-left:${Math.min(depth, 6) * 0.6}em`, title: span.name }, span.name),
      h("span.track", h(`i.${kind}`,
        { style: `left:${share(span.started - start)}%;width:${share(span.ended - span.started)}%` })),
      h("small", seconds(Math.max(0, span.ended - span.started)))];
    const facts = Object.entries({ ...span.attributes, ...(span.error && { error: span.error }) })
      .map(([name, value]) =>
        h("div", h("span.muted", `${name}: `), typeof value === "string" ? value : JSON.stringify(value)));
    return [span.place != null ? h("a.span", { href: `#call-${span.place}` }, bar)
      : facts.length ? h("details", h("summary.span", bar), h("div.text.mono", facts)) : h("div.span", bar),
    children.get(span.span_id)?.map((child) => rows(child, depth + 1))];
  }
  const whole = { name: "episode", span_id: episode.span_id, started: episode.started, ended: episode.ended ?? end };
  // Spans whose parent never arrived come after the tree.
  return card("Timeline", h("div.scroll", rows(whole, 0), all.map((span) => rows(span, 1))),
    more > 0 && h("small", `${count(more, "later span")} left out.`));
}

export function view(data) {
  const { episode, thumb_teaches, thumb_name_taken, hits, first, spans, more_spans, has_tokenizer, page } = data;
  const { calls, id } = episode;
  const turn = (place, label) => h("a.button", { href: callUrl(place) }, label);
  const printed = (title, text) => text && card(title, h("div.scroll.text.mono", { tabindex: 0 }, text));
  const isRetold = episode.cause?.toLowerCase().endsWith(episode.error?.toLowerCase());
  return [
    h("div.row.title", h("h1", "Episode ", h("span.mono", id)), statusChip(episode), h("span.gap"),
      h("a.button", { href: url("/compare", { episode: id }) }, "Its group"),
      h("a.button", { href: beforeAndAfter(episode) }, "Before and after")),
    h("dl.tiles",
      tile("Reward", number(episode.reward), episode.reward == null ? "unscored"
        : episode.trained_step ? `trained in step ${episode.trained_step}` : "not trained"),
      tile("Task", h("a.clip", { href: url("/episodes", taskOf(episode)) }, short(episode.task_id)),
        `${episode.phase}, version ${episode.policy_version}`),
      tile("Calls", number(episode.recorded),
        calls.length === episode.recorded && `${count(sum(calls.map((each) => each.output_tokens)), "token")} sampled`),
      tile("Took", episode.ended ? seconds(episode.ended - episode.started) : "–", `from ${when(episode.started)}`),
      episode.parent_id && tile("Branched",
        h("a", { href: episodeUrl(episode.parent_id) }, `at call ${episode.branch_point}`),
        episode.diverged ? "it left the record too early" : episode.by_surprise ? "where the reply was unlikely"
          : "earlier calls were replayed")),
    episode.error && h("section.finding", h("h2", episode.cause), !isRetold && h("p.text", episode.error)),
    hits.filter((hit) => hit.call === null).map((hit) => h("p.hit", excerpt(hit.excerpt, 60))),
    h("div.split",
      h("section.card", toolbar(episode, hits),
        tint && !has_tokenizer && calls.some((each) => each.tokens.length) &&
          h("p.muted", "Tokens are shown by id, because the model's tokenizer.json is not on this machine."),
        first > 0 && h("div.row.pages", turn(first - 1, "← Earlier calls")),
        calls.length ? calls.map((each) => call(each, { tint })) : empty("There is no model call to show."),
        first + page < episode.recorded && h("div.row.pages", turn(first + page, "Later calls →"))),
      h("aside", printed("Answer", episode.answer), printed("Expected", episode.expected), rewards(episode),
        thumbs(episode, thumb_teaches, thumb_name_taken), additions(episode), waterfall(episode, spans, more_spans),
        printed("The agent's stderr", episode.stderr))),
  ];
}
