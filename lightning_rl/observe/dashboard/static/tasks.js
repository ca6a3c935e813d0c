// An evaluation task by task, against an earlier one that was made under the same conditions.

import { chip, count, empty, h, number, params, signed, table, thumbnails, tone, url } from "./dom.js";
import { answer } from "./episodes.js";

const query = Object.fromEntries(params);
const first = Number(query.first ?? 0);
const changed = (changes) => url("/compare", { ...query, first: null, ...changes });

function choosers({ before, after, choices, served }) {
  const severalModels = new Set(choices.map((each) => each.model).filter(Boolean)).size > 1;
  const option = (chosen) => (each) => h("option", { value: each.name, selected: each.name === chosen?.name },
    `Version ${each.policy_version}${served > 0 && each.policy_version === served ? " (served)" : ""}`,
    severalModels && each.model && ` of ${each.model}`, each.task_file && ` on ${each.task_file}`,
    `: ${number(each.reward)}`, !each.is_alike && ", other conditions");
  const chooser = (label, changes, options) => h("label", label, h("select",
    { "aria-label": label, autocomplete: "off",
      onchange: ({ target }) => location.assign(changed(changes(target.value))) },
    options));
  const rivals = choices.filter((each) => each.is_alike && each.name !== after.name);
  return choices.length > 1 && h("div.row.choices",
    rivals.length > 0 && chooser("Before", (name) => ({ before: name, after: after.name }),
      [h("option", { value: after.name }, "None"), rivals.map(option(before))]),
    chooser("After", (name) => ({ before: null, after: name }), choices.map(option(after))));
}

export function view(data) {
  const { tasks, before, after, counts, pass_mark, page } = data;
  if (!after)
    return [h("h1", "Compare"), empty("Tasks appear here once an evaluation has ended. Until then, open one of the ",
      h("a", { href: url("/episodes") }, "episodes"), " and choose “Its group”.")];
  const kind = query.kind ?? "all";
  const kinds = [["all", "All tasks"], ["failing", before ? "Still failing" : "Failing"],
    ...(before ? [["worse", "Worse"], ["better", "Better"], ["same", "The same"]] : [])];
  const pair = { before: before?.name ?? after.name, after: after.name };
  return [
    h("h1", after.task_file ?? "Held-out tasks", h("small", before
      ? `version ${before.policy_version} against version ${after.policy_version}, with those that got worse first`
      : `version ${after.policy_version}, with the lowest rewards first`)),
    choosers(data),
    h("div.tiles", kinds.map(([name, label]) =>
      h("a.tile", { href: changed({ kind: name }), "aria-current": name === kind && "true" },
        h("span.label", label), h("b", number(counts[name])),
        name === "failing" && h("small", `reward of ${number(pass_mark)} or less`)))),
    tasks.length ? h("section.card.list", table([
      ["Task", (task) => [thumbnails(task),
        h("a.stop.clip", { href: url("/compare", { task: task.task_id, ...pair }) },
        task.prompt || task.task_id), h("small.clip", `task ${task.task_id}`), h("div.narrow", answer(task))], "wide"],
      ["Answer", answer, "wide.extra.answer"],
      before && ["Before", (task) => number(task.before), "figure.extra"],
      [before ? "After" : "Reward", (task) => h("b", number(task.after)), "figure"],
      before && ["Change", (task) => chip(signed(task.gain), tone(task.gain)), "figure"],
    ].filter(Boolean), tasks)) : empty("No task is of this kind."),
    counts[kind] > page && h("div.row.pages",
      first > 0 && h("a.button", { href: changed({ first: Math.max(0, first - page) }) }, "← Earlier"),
      h("span.muted", `${number(first + 1)} to ${number(first + tasks.length)} of ${count(counts[kind], "task")}`),
      first + page < counts[kind] && h("a.button", { href: changed({ first: first + page }) }, "Later →")),
  ];
}
