"""The tables and the event that the API and the worker share."""

import os
from decimal import Decimal

import psycopg
from pydantic import BaseModel
from sqlalchemy import ForeignKey, Numeric
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

engine = create_async_engine(
    "postgresql+psycopg://",
    async_creator=lambda: psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]),
    pool_pre_ping=True,
)
sessions = async_sessionmaker(engine, expire_on_commit=False)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[Decimal] = mapped_column(Numeric(12, 2))


class Invoice(Base):
    __tablename__ = "invoices"
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), primary_key=True)
    total: Mapped[Decimal] = mapped_column(Numeric(12, 2))


class OrderPlaced(BaseModel):
    order_id: int
    total: Decimal
