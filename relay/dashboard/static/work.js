// The pages about what runs: workers, jobs and schedules.

import { action, age, badge, card, clipped, excerpt, h, messageLink, number, pager, table, time } from "./parts.js";
import { get } from "./server.js";

function doing(worker) {
  if (worker.state === "stale") return `No heartbeat for ${age(worker.silent_seconds)}`;
  const busy = Object.entries(worker.activity).map(([route, { in_flight, oldest_seconds, message_id, overdue }]) =>
    h(
      "div.prose",
      { "data-key": route },
      `${route}: ${number(in_flight)} in flight, longest ${age(oldest_seconds)} `,
      message_id && messageLink(message_id),
      overdue && ", past its timeout",
    ),
  );
  return busy.length ? busy : "Idle";
}

function inHand({ in_hand, first_in_hand }) {
  const listed = first_in_hand.map(({ route, id }) => h("div.prose", {}, `${route}: `, id ? messageLink(id) : "no longer retained"));
  return in_hand ? [listed, in_hand > listed.length && h("small", {}, `and ${number(in_hand - listed.length)} more`)] : "Nothing";
}

const PROCESS = { Host: (worker) => clipped(worker.host), Process: (worker) => `${worker.pid}` };

export const workers = {
  title: "Workers",
  async content(values) {
    const { workers, exits } = await get("workers", values);
    const live = {
      ...PROCESS,
      State: (worker) => badge(worker.state),
      Started: (worker) => time(worker.started_at),
      Routes: (worker) => clipped(worker.routes.join(", ")),
      Doing: doing,
    };
    const ended = {
      ...PROCESS,
      Ended: (exit) => time(exit.at),
      Cause: (exit) => badge(exit.cause),
      Detail: (exit) => excerpt(exit.detail),
      "In hand": inHand,
    };
    return [
      card(null, table(live, workers, "No workers. Start a host with relay run.")),
      card("Recent exits", table(ended, exits.rows, "None."), pager("workers", values, "offset", exits.next, "Earlier exits")),
    ];
  },
};

export const cancel = (id, topic) =>
  action("Cancel", `messages/${id}/cancel`, {}, (count) => (count ? "It is being cancelled." : "It has already ended."), `Cancel ${topic}, message ${id}?`);

export const progress = (share) =>
  share == null ? "Not reported" : [h("progress", { value: share, "aria-label": "Progress" }), ` ${Math.floor(100 * share + 1e-9)}%`];

export const jobs = {
  title: "Jobs",
  async content(values) {
    const { rows, next } = await get("jobs", values);
    const columns = {
      Message: (job) => messageLink(job.message_id),
      Route: (job) => clipped(job.route),
      Topic: (job) => clipped(job.topic),
      Key: (job) => clipped(job.key),
      Progress: (job) => progress(job.progress),
      "Last saved": (job) => time(job.updated_at),
      "": (job) => (job.cancelling ? badge("cancelling") : cancel(job.message_id, job.topic)),
    };
    return card(
      null,
      table(columns, rows, "No tracked job is running.", (job) => `${job.route} ${job.message_id}`),
      pager("jobs", values, "offset", next, "More jobs"),
    );
  },
};

export const schedules = {
  title: "Schedules",
  async content() {
    const columns = {
      Schedule: (schedule) => clipped(schedule.name),
      State: (schedule) => badge(schedule.state),
      When: (schedule) => h("code", {}, clipped(schedule.timing)),
      Topic: (schedule) => clipped(schedule.topic),
      Last: (schedule) => time(schedule.last_at) ?? "Not yet",
      Next: (schedule) => schedule.state !== "paused" && time(schedule.next_at),
    };
    return card(null, table(columns, await get("schedules"), "No schedules. Add one under [schedules] in relay.toml."));
  },
};
