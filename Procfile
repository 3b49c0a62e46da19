release: relay migrate
worker: relay run
