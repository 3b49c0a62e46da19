// harness.py, for the Node peers.
import { randomBytes, randomInt } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";

const BATCH = 1000;
const now = () => Number(process.hrtime.bigint()) / 1e9;
const say = (line) => new Promise((done) => process.stdout.write(JSON.stringify(line) + "\n", done));

const WORDS = ["blue", "cotton", "shirt", "steel", "lamp", "garden", "chair", "small", "oak", "travel"];
const many = (length, make) => Array.from({ length: Math.floor(length) }, make);
const line = () => ({
  sku: randomBytes(8).toString("hex"),
  name: many(3, () => WORDS[randomInt(WORDS.length)]).join(" "),
  quantity: randomInt(1, 10),
  price: randomInt(100, 100_000) / 100,
  weight: Math.random(),
});
let lists;

function keyOf(run, number) {
  const n = Math.floor(number / run.copies);
  const key = run.zipf ? Math.floor(run.keys ** ((n * 0.6180339887498949) % 1)) : n % (run.keys || BATCH);
  return `k${key * run.copies + (number % run.copies)}`;
}

function message(run, n) {
  if (run.size < 100) return { n, a: 0 };
  lists ??= run.size < 1000 ? ["x".repeat(run.size - 65)] : many(Math.min(64, 8e6 / run.size), () => many(run.size / 107, line));
  return { n, key: keyOf(run, n), event: "order.created", note: lists[n % lists.length] };
}

const messages = (run, first, end) => Array.from({ length: end - first }, (_, i) => message(run, first + i));

function* batches(run) {
  const step = Math.min(BATCH, Math.floor(20_000_000 / run.size));
  for (let i = 0; i < run.preload; i += step) yield messages(run, i, Math.min(i + step, run.preload));
}

const load = (peer, run) => peer.load(run, batches(run));

async function work(peer, run) {
  const seen = [], times = [];
  const record = (body) => { seen.push(body.n); times.push(now()); };
  let handle = record;
  if (run.url) {
    const { Pool } = await import("undici");
    const url = new URL(run.url), http = new Pool(url.origin, { connections: 100 });
    const headers = { "content-type": "application/json" };
    handle = async (body) => {
      const reply = await http.request({ path: url.pathname, method: "POST", headers, body: JSON.stringify(body) });
      await reply.body.dump();
      if (reply.statusCode >= 300) throw new Error(`HTTP ${reply.statusCode}`);
      record(body);
    };
  }
  const start = await peer.worker(run, handle);
  const input = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
  await say({ ready: process.pid });
  await input.next();
  let told = 0;
  const progress = setInterval(() => seen.length !== told && say({ count: (told = seen.length) }), run.report_every * 1000);
  await start();
  await input.next();
  clearInterval(progress);
  await say({ seen, times });
}

async function produce(peer, run) {
  const enqueue = await peer.producer(run);
  const clients = Array.from({ length: run.connections }, () => new pg.Client(run.dsn));
  await Promise.all(clients.map((client) => client.connect()));
  message(run, 0);
  const commits = new Array(Math.ceil(run.messages / run.burst)).fill(0), began = now();
  let next = 0;
  await Promise.all(clients.map(async (client) => {
    for (let nth = next++; nth < commits.length; nth = next++) {
      const first = nth * run.burst, early = run.rate ? began + first / run.rate - now() : 0;
      if (early > 0) await sleep(early * 1000);
      const bodies = messages(run, first, Math.min(first + run.burst, run.messages));
      await client.query("begin");
      await enqueue(client, run.burst > 1 ? bodies : bodies[0]);
      commits[nth] = now();
      await client.query("commit");
    }
  }));
  await say({ seconds: now() - began, commits });
}

export async function main(peer) {
  const run = JSON.parse(process.env.BENCHMARK_RUN);
  await { load, work, produce }[run.role](peer, run);
  process.exit(0);
}
