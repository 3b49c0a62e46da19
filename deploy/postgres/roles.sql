-- Run once for each server, as a role with CREATEROLE. Then give each login its role:
--   CREATE ROLE shop LOGIN PASSWORD '...' IN ROLE relay_producer;
CREATE ROLE relay_producer;
CREATE ROLE relay_job_client IN ROLE relay_producer;
CREATE ROLE relay_host;
CREATE ROLE relay_reader;
CREATE ROLE relay_autoscaler;
