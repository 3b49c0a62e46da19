// pg-boss with batch fetch and burst mode; the ordered scenario uses the key_strict_fifo policy.
import { PgBoss } from "pg-boss";
import { main } from "./harness.mjs";

async function connect(run, options) {
  const boss = new PgBoss({ connectionString: run.dsn, ...options });
  boss.on("error", console.error);
  await boss.start();
  return boss;
}
const clientOnly = { supervise: false, schedule: false };

await main({
  async load(run, batches) {
    const boss = await connect(run, clientOnly), ordered = run.keys > 0;
    await boss.createQueue("bench", { policy: ordered ? "key_strict_fifo" : "standard", notify: run.settings.notify });
    for (const batch of batches)
      await boss.insert("bench", batch.map((data) => (ordered ? { data, singletonKey: data.key } : { data })));
    await boss.stop();
  },

  async worker(run, handle) {
    const { notify, ...options } = run.settings;
    const boss = await connect(run, { useListenNotify: notify });
    const polling = { burstWhenBatchFull: true, notifyPollingIntervalSeconds: options.pollingIntervalSeconds };
    return () => boss.work("bench", { ...polling, ...options }, async (jobs) => {
      await Promise.all(jobs.map((job) => handle(job.data)));
    });
  },

  async producer(run) {
    const boss = await connect(run, clientOnly);
    const on = (client) => ({ db: { executeSql: (text, values) => client.query(text, values) } });
    if (run.burst > 1) return (client, bodies) => boss.insert("bench", bodies.map((data) => ({ data })), on(client));
    return (client, body) => boss.send("bench", body, on(client));
  },
});
